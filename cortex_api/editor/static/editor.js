// Entry point. Authenticates the browser, and renders the page for the route in the URL fragment.

import { authenticateBrowser } from "./api.js";
import { h, renderInlineCode, renderLogo, renderNotice, setChildren } from "./dom.js";
import { draft, fetchReview, loadDraft, refreshDraft, renderReactive, waitForRequests } from "./draft.js";
import { showValidationErrors } from "./errors.js";
import { buildSettingsPage } from "./settings.js";
import { showSavedPage, showStartupErrorPage } from "./status-pages.js";
import { buildWizardPage } from "./wizard.js";

const parseRoute = () => location.hash.split("/").slice(1);
const isReviewRoute = () => parseRoute()[1] === "review";
// A failed request is ignored here because the banner displays its error.
const syncDraft = () => (isReviewRoute() ? fetchReview() : refreshDraft()).catch(() => {});

const renderBanner = () => [
  draft.errorMessage && renderNotice("error", renderInlineCode(draft.errorMessage)),
  draft.notice && renderNotice("info", renderInlineCode(draft.notice)),
];

async function showPage() {
  await (isReviewRoute() ? syncDraft() : waitForRequests());
  const [mode, pageKey] = parseRoute();
  if (mode === "saved" && !draft.changed) return showSavedPage();
  const { title, description, renderBody, nav, modeLink, actions } = (
    mode === "setup" ? buildWizardPage : buildSettingsPage
  )(pageKey);
  const heading = h("h1", { tabindex: -1 }, title);
  const brand = h(".brand", renderLogo(), "Cortex");
  document.title = `${title} · Cortex`;
  setChildren(
    document.body,
    h("header.page-header", brand, h("span.path.mono", draft.path), modeLink),
    h(
      ".page-layout",
      nav,
      h(
        "main.stack",
        h(".stack.compact", heading, h("p.muted", description)),
        renderReactive(() => [draft.errorMessage, draft.notice], renderBanner),
        renderBody(),
        h("footer.actions", actions),
      ),
    ),
  );
  showValidationErrors();
  scrollTo(0, 0);
  heading.focus({ preventScroll: true });
}

async function startEditor() {
  try {
    await authenticateBrowser();
    await loadDraft();
  } catch (error) {
    return showStartupErrorPage(error);
  }
  document.addEventListener("draftchange", () => {
    showValidationErrors();
    if (isReviewRoute() && draft.review && draft.review.version !== draft.version) syncDraft();
  });
  addEventListener("focus", syncDraft); // The file may have been edited in another window.
  await showPage();
}

// Pasting a new one-time link into this tab changes only the URL fragment, so it needs an explicit reload.
addEventListener("hashchange", () =>
  location.hash.includes("?token=") ? location.reload() : draft.values && showPage(),
);
startEditor();
