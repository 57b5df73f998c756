// Budget input fields, and the dialog that raises an exceeded budget.

import { h, renderField } from "../dom.js";
import { showConfirmDialog } from "./actions.js";

export function createBudgetFields(budget = {}) {
  const tokensInput = h("input", { type: "number", min: 1, value: budget.tokens });
  const usdInput = h("input", { type: "number", min: 0, step: "any", value: budget.usd });
  const readNumber = (input) => (input.value ? Number(input.value) : null);
  return {
    fields: h(
      ".grid.narrow",
      renderField("Budget in tokens", tokensInput),
      renderField("Budget in dollars", usdInput),
    ),
    readBudget: () => ({ tokens: readNumber(tokensInput), usd: readNumber(usdInput) }),
  };
}

/**
 * Calls `sendRequest` with a JSON body. After a `budget_exceeded` error, prompts for a new budget
 * first, because the session or batch would otherwise stop again immediately.
 */
export async function runWithBudgetPrompt({ error, budget }, confirmLabel, sendRequest) {
  if (error?.code !== "budget_exceeded") return sendRequest({});
  const { fields, readBudget } = createBudgetFields(budget);
  const text = "Spending so far counts against the new budget.";
  showConfirmDialog({ title: "Raise the budget", text, confirmLabel, fields }, () =>
    sendRequest({ budget: readBudget() }),
  );
}
