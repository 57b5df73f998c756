// Agent selection and naming, for deployments with a team.

import { getJson } from "../app/api.js";
import { renderSelect } from "./layout.js";

/** Returns a <select> whose value is "" for the lead agent, or null if there is no other agent. */
export async function createAgentPicker() {
  const [leadAgent, ...otherAgents] = (await getJson("/agents")).data;
  if (!otherAgents.length) return null;
  return renderSelect({ "aria-label": "Agent" }, [
    ["", leadAgent.routes ? "Route automatically" : leadAgent.name],
    ...otherAgents.map(({ name }) => [name, name]),
  ]);
}

export const getAgentName = (session) => session.ant ?? session.agent;
