// Converts config keys to display labels.

const LABELS_BY_KEY = {
  llm_access: "Models",
  default: "Default model",
  providers: "More models",
  llm_provider: "Model",
  args: "Arguments",
  env: "Environment",
  auth: "Authentication",
  working_dir: "Working directory",
  base_path: "Storage directory",
  human_in_loop: "Human in the loop",
  react: "ReAct loop",
  workspace_bash: "Workspace",
  hitl_enabled: "Ask before each change",
  usd: "US dollars",
};
const WORD_REPLACEMENTS = {
  env_var: "variable",
  seconds: "(seconds)",
  days: "(days)",
  ms: "(ms)",
  mb: "(MB)",
  sqlite: "SQLite",
  ...Object.fromEntries(
    ["api", "url", "tls", "id", "ca", "db", "wal", "ui", "mime", "mcp"].map((acronym) => [
      acronym,
      acronym.toUpperCase(),
    ]),
  ),
};

export function formatLabel(key) {
  if (Object.hasOwn(LABELS_BY_KEY, key)) return LABELS_BY_KEY[key];
  const words = String(key).match(/env_var|[^_]+/g) ?? [key];
  const label = words
    .map((word) => (Object.hasOwn(WORD_REPLACEMENTS, word) ? WORD_REPLACEMENTS[word] : word))
    .join(" ");
  return label[0].toUpperCase() + label.slice(1);
}
