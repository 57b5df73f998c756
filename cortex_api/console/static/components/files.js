// File downloads. A link cannot send an Authorization header, so files are fetched as blobs.

import { fetchResponse, path, throwUnreachable } from "../app/api.js";
import { h } from "../dom.js";
import { renderActionButton } from "./actions.js";
import { formatBytes } from "./format.js";
import { renderIcon } from "./icons.js";

// SVG is excluded because it can contain scripts.
const IMAGE_MEDIA_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/** Overrides the media type of `blob`, because a text/html blob URL would run in this origin. */
export function saveBlob(blob, filename) {
  const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  h("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const fetchBlob = async (url, params) =>
  (await fetchResponse(url, { params })).blob().catch(throwUnreachable);

export const downloadFile = async (url, filename, params) =>
  saveBlob(await fetchBlob(url, params), filename);

function renderImagePreview(url, file) {
  const image = h("img.image-preview", {
    alt: file.path,
    onload: () => URL.revokeObjectURL(image.src),
  });
  fetchBlob(url).then(
    (blob) => (image.src = URL.createObjectURL(blob)),
    () => image.remove(), // The file's download button reports the error when clicked.
  );
  return image;
}

export function renderFileList(sessionId, files) {
  if (!files.length) return null;
  const getFileUrl = (file) => path`/sessions/${sessionId}/files/${file.path}`;
  const renderDownloadButton = (file) =>
    renderActionButton(
      "button.file",
      [renderIcon("file"), h("bdi.truncate", file.path), h("span.hint", formatBytes(file.size))],
      () => downloadFile(getFileUrl(file), file.path.split("/").at(-1)),
    );
  const imageFiles = files
    .filter((file) => IMAGE_MEDIA_TYPES.includes(file.media_type))
    .slice(0, 8);
  return [
    imageFiles.length > 0 &&
      h(
        ".row",
        imageFiles.map((file) => renderImagePreview(getFileUrl(file), file)),
      ),
    h(".row", files.map(renderDownloadButton)),
  ];
}
