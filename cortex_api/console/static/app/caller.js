// The authenticated caller. These checks only select which controls to render; the API enforces
// authorization.

/** The response of GET /me, assigned after sign-in. */
export const caller = {};

export const hasWriteScope = () =>
  caller.scopes.includes("write") || caller.scopes.includes("admin");

/** Returns the user ID that owns the caller's chats. A service token has no `user_id`. */
export const getChatUserId = () => caller.user_id ?? "default";

export const canAccessUser = (userId) => caller.user_id === null || caller.user_id === userId;
