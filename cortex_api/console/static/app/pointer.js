// A button that is replaced between pointerdown and pointerup receives no click event, so renders
// are deferred until the pointer is released.

const PRESS_TIMEOUT_MS = 1000;
let pointerRelease = Promise.withResolvers();
pointerRelease.resolve();

addEventListener("pointerdown", () =>
  setTimeout((pointerRelease = Promise.withResolvers()).resolve, PRESS_TIMEOUT_MS),
);
for (const eventType of ["pointerup", "pointercancel"])
  addEventListener(eventType, () => setTimeout(pointerRelease.resolve));

export const waitForPointerRelease = () => pointerRelease.promise;
