// Presentation metadata that the JSON Schema lacks, such as field order, choices and suggestions.
// A config key with no entry here still gets a working control.

import { formMetadata, getValue } from "./draft.js";

const listKeys = (path) => Object.keys(getValue(path) ?? {});
const listModelNames = () => ["default", ...listKeys(["llm_access", "providers"])];
const listOtherTaskTypes = ({ path }) =>
  Object.values(getValue(["task_types"]) ?? {}).flatMap((taskType, index) =>
    index !== path[1] && taskType?.name ? [taskType.name] : [],
  );
const listServerCapabilityHints = () =>
  Object.values(getValue(["tool_servers"]) ?? {}).flatMap((server) => server?.capability_hints ?? []);
const getSiblingValue = ({ path }, key) => getValue([...path.slice(0, -1), key]);
/** Joins the path with dots, and writes each list index as "#". */
const formatGenericPath = ({ path }) => path.map((segment) => (typeof segment === "number" ? "#" : segment)).join(".");
const applyFirstMatchingRule = (rules, field) =>
  rules.find(([pattern]) => pattern.test(formatGenericPath(field)))?.[1](field);

const CHOICE_RULES = [
  [/^llm_access\..*\.provider$/, () => Object.keys(formMetadata.models)],
  [/^llm_access\.roles\.|\.fallbacks\.#$|\.llm_provider$/, listModelNames],
  [/^task_types\.#\.(depends_on\.#|for_each)$/, listOtherTaskTypes],
  [/^task_types\.#\.tool_servers\.#$/, () => listKeys(["tool_servers"])],
  [/^task_types\.#\.capability_hint$/, () => [...formMetadata.hints, ...listServerCapabilityHints()]],
];
const SUGGESTION_RULES = [
  [/^llm_access\..*\.model$/, (field) => formMetadata.models[getSiblingValue(field, "provider")] ?? []],
  [/\.cron$/, () => ["0 7 * * *", "0 7 * * mon-fri", "0 * * * *", "0 6 1 * *"]],
  [/\.timezone$/, () => Intl.supportedValuesOf("timeZone")],
];
const KEYS_BY_AUTH_TYPE = {
  bearer: ["token_env_var"],
  api_key: ["key_env_var", "header"],
  basic: ["username", "password_env_var"],
  oauth2: ["issuer", "client_id", "client_secret_env_var", "scope"],
};
// The keys that a section always shows, by schema definition name. Other unset keys go under "More settings".
const BASIC_KEYS = {
  ModelConfig: () => ["provider", "model", "api_key_env_var", "base_url"],
  TaskType: () => ["name", "description", "capability_hint", "output_format", "depends_on"],
  ScheduleConfig: () => ["cron", "timezone", "request"],
  Auth: (auth) => ["type", ...(KEYS_BY_AUTH_TYPE[auth?.type] ?? [])],
  ToolServer: (server) => (server?.url ? ["url", "auth", "headers"] : ["command", "args", "env"]),
};
const ASSIGNMENT_PATTERN = /^([A-Za-z_]\w*)=(.*)$/s;
const ENTRY_LABELS = {
  ModelConfig: "model",
  TaskType: "task type",
  ScheduleConfig: "schedule",
  ToolServer: "tool server",
};

export const getChoices = (field) => applyFirstMatchingRule(CHOICE_RULES, field);
export const getSuggestions = (field) => applyFirstMatchingRule(SUGGESTION_RULES, field);
export const getBasicKeys = (field) => BASIC_KEYS[field.schema.name]?.(field.value) ?? field.keys;
export const getEntryLabel = (field) => ENTRY_LABELS[field.schema.name] ?? "entry";
export const isLongText = ({ key }) => /^(description|request|report|instruction)$|_(guidance|notes)$/.test(key);
export const supportsCheck = (field) => ["ModelConfig", "ToolServer"].includes(field.schema.name);

/** Whether `field` is a provider whose selected model is in its catalogue but not in that of `newProvider`. */
export function shouldClearModel(field, newProvider) {
  const hasModel = (provider) => formMetadata.models[provider]?.includes?.(getSiblingValue(field, "model"));
  return (
    field.key === "provider" && hasModel(field.value) && !hasModel(newProvider) && formMetadata.models[newProvider]
  );
}

/** Builds a tool server config from `text`, which is a URL or a command line with shell quoting. */
export function parseToolServer(text) {
  if (/^\w+:\/\//.test(text)) return { url: text };
  const tokens = text.match(/(?:"[^"]*"|'[^']*'|\S)+/g).map((token) => token.replace(/"([^"]*)"|'([^']*)'/g, "$1$2"));
  const startIndex = tokens[0] === "env" && ASSIGNMENT_PATTERN.test(tokens[1]) ? 1 : 0;
  const commandIndex = tokens.findIndex((token, index) => index >= startIndex && !ASSIGNMENT_PATTERN.test(token));
  if (commandIndex < 0) throw new Error("Enter a command after the variable assignments.");
  const env = tokens.slice(startIndex, commandIndex).map(parseAssignment);
  const [command, ...args] = tokens.slice(commandIndex);
  return { command, ...(args.length > 0 && { args }), ...(env.length > 0 && { env: Object.fromEntries(env) }) };
}

/** Returns [name, value]. A value of the form `$NAME` is converted to the config's `${NAME}` syntax. */
function parseAssignment(token) {
  const [, name, value] = ASSIGNMENT_PATTERN.exec(token);
  return [name, value.replace(/^\$([A-Z_][A-Z0-9_]*)$/, "$${$1}")];
}
