// Light or dark theme. The system preference applies unless the user overrides it.

const root = document.documentElement;

export function applyTheme() {
  root.dataset.theme = localStorage.getItem("cortex:theme") ?? "";
}

export function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const nextTheme = (root.dataset.theme || systemTheme) === "dark" ? "light" : "dark";
  localStorage.setItem("cortex:theme", nextTheme === systemTheme ? "" : nextTheme);
  applyTheme();
}
