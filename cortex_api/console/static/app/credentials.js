// Stores the Authorization header in web storage. Unlike a cookie, the browser never attaches it
// to a cross-site request.

const STORAGE_KEY = `cortex:${location.pathname}`; // Several agents may be mounted on one host.

export const getAuthHeader = () =>
  sessionStorage.getItem(STORAGE_KEY) ?? localStorage.getItem(STORAGE_KEY);

export function clearAuthHeader() {
  sessionStorage.removeItem(STORAGE_KEY);
  localStorage.removeItem(STORAGE_KEY);
}

/** Unless `isPersistent` is true, `header` is discarded when the tab closes. */
export const storeAuthHeader = (header, isPersistent) =>
  (isPersistent ? localStorage : sessionStorage).setItem(STORAGE_KEY, header);

export const buildBasicAuthHeader = (username, password) =>
  `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`${username}:${password}`)))}`;

/**
 * Removes the token that `cortex dev` puts in the URL, and returns whether one was present.
 * The token is stored only on a loopback host: on other hosts, a crafted link could sign the user
 * in to an attacker's account (login CSRF).
 */
export function consumeUrlToken() {
  const [, hashWithoutToken, token] = location.hash.match(/^(.*)\?token=([\w-]+)$/) ?? [];
  if (!token) return false;
  history.replaceState(null, "", hashWithoutToken);
  if (["127.0.0.1", "[::1]", "localhost"].includes(location.hostname))
    storeAuthHeader(`Bearer ${token}`);
  return true;
}
