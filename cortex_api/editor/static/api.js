// The client for the editor's API. It authenticates with the token obtained in exchange for the one-time link.

const TOKEN_STORAGE_KEY = "cortex-editor-token";

class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/** Sends a POST request if `body` is given, and otherwise a GET request. */
export async function callApi(route, body, token = localStorage.getItem(TOKEN_STORAGE_KEY)) {
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  const requestOptions = body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers };
  const response = await fetch(`api/${route}`, requestOptions).catch(() => {
    throw new ApiError({ code: "stopped", message: "The editor has stopped. Start it again in the terminal." });
  });
  if (response.status === 413)
    throw new ApiError({ message: "The value is too large. The config file is limited to 2 MB." });
  const responseBody = await response.json();
  if (!response.ok) throw new ApiError(responseBody.error);
  return responseBody;
}

/** Removes the one-time token from the URL, and exchanges it unless this browser is already authenticated. */
export async function authenticateBrowser() {
  const [route, oneTimeToken] = location.hash.split("?token=");
  if (!oneTimeToken) return;
  history.replaceState(null, "", route);
  const isAuthenticated = await callApi("draft").catch((error) => error.code !== "unauthorized");
  if (!isAuthenticated)
    localStorage.setItem(TOKEN_STORAGE_KEY, (await callApi("enter", {}, encodeURIComponent(oneTimeToken))).token);
}
