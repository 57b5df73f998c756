// The application shell: navigation and account controls, shared by all pages.

import { renderIcon } from "../components/icons.js";
import { h, renderLogo, setChildren } from "../dom.js";
import { getJson } from "./api.js";
import { caller, hasWriteScope } from "./caller.js";
import { clearAuthHeader, getAuthHeader } from "./credentials.js";
import { errorBanner, startPolling } from "./polling.js";
import { startRouter } from "./router.js";
import { toggleTheme } from "./theme.js";

const MAX_INBOX_COUNT = 99;

async function pollInboxCount(badge) {
  async function loadCount() {
    const { data, next_cursor } = await getJson("/reports/open", { limit: MAX_INBOX_COUNT });
    setChildren(
      badge,
      data.length > 0 && [
        h("span.visually-hidden", ", "),
        data.length,
        next_cursor && "+",
        h("span.visually-hidden", " open"),
      ],
    );
  }
  await startPolling(new AbortController().signal, 5000, loadCount).then(
    (requestPoll) => addEventListener("hashchange", requestPoll),
    () => setTimeout(pollInboxCount, 2000, badge),
  );
}

function signOut() {
  clearAuthHeader();
  location.reload();
}

export function renderShell({ title }) {
  const inboxBadge = h("span.count");
  const sections = [
    "Overview",
    "Sessions",
    "Chat",
    "Inbox",
    "Batches",
    ...(caller.is_operator ? ["Schedules"] : []),
  ];
  const links = sections.map((name) =>
    h(
      "a",
      { href: `#/${name.toLowerCase()}` },
      renderIcon(name.toLowerCase()),
      h("span", name),
      name === "Inbox" && inboxBadge,
    ),
  );
  const renderIconButton = (label, iconName, onclick) =>
    h(
      "button.tertiary.square",
      { "aria-label": label, title: label, onclick },
      renderIcon(iconName),
    );
  const main = h("main", { tabindex: -1 });
  setChildren(
    document.body,
    h("button.skip-link", { onclick: () => main.focus() }, "Skip to the page"),
    h(
      "header.sidebar",
      h("a.brand", { href: "#/" }, renderLogo(), h("span.truncate", title)),
      h("nav", { "aria-label": "Sections" }, links),
      h(
        ".account",
        h(
          ".grow",
          h(".truncate", caller.user_id ?? "All users"),
          h(".hint.truncate", hasWriteScope() ? caller.agent_name : "Read only"),
        ),
        renderIconButton("Switch between light and dark", "theme", toggleTheme),
        getAuthHeader() && renderIconButton("Sign out", "logout", signOut),
      ),
    ),
    errorBanner,
    main,
  );
  startRouter(main, (section, heading) => {
    document.title = `${heading} · ${title}`;
    for (const link of links) link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  });
  pollInboxCount(inboxBadge);
}
