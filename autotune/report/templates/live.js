"use strict";
// Follows the dashboard's folder, and says at the top whether the page is up to date.
const PAUSE_MS = 2000, LONGEST_PAUSE_MS = 20_000, LATE_MS = 8000, GIVE_UP_MS = 120_000;
let answeredAt = new Date(), changedAt = new Date(), held = false, pressed = false, pointerY = null;

function tell(trouble) {
  const status = document.getElementById("live");
  const words = trouble
    ? `This page is stale: it is from ${answeredAt.toLocaleTimeString()}. ${trouble}`
    : held
      ? "The text that you have selected is stale. Clear the selection to update it."
      : `Live. This page last changed at ${changedAt.toLocaleTimeString()}.`;
  if (status.textContent !== words) status.textContent = words;
  status.classList.toggle("stale", Boolean(trouble || held));
}

async function read(path) {
  const answer = await fetch(path, { signal: AbortSignal.timeout(GIVE_UP_MS) }).catch(() => {
    throw new Error("Its server does not answer.");
  });
  if (!answer.ok) throw new Error(await answer.text());
  return answer.text();
}

// The browser would hold the window's first line still, though its card may grow and push away what is being read.
// So this holds the part that is nearest to the pointer, or else to the middle. At the very top, the top stays.
function keepingPlace(change) {
  const y = pointerY ?? innerHeight / 2, distance = ({ top, bottom }) => Math.max(top - y, y - bottom, 0);
  const parts = Array.from(document.querySelectorAll("#page :is(p, h2, .plot, .scroll)"), (part) => [part, part.getBoundingClientRect()]);
  const scrolled = scrollY > 0;
  change();
  const [nearest] = parts.filter(([part]) => part.isConnected).sort(([, a], [, b]) => distance(a) - distance(b));
  if (scrolled && nearest) scrollBy(0, nearest[0].getBoundingClientRect().top - nearest[1].top);
}

async function update() {
  if ((await read("/stamp")) === data.live && !held) return;
  const newer = new DOMParser().parseFromString(await read("/"), "text/html");
  if (dataOf(newer).live === "unread") throw new Error(newer.getElementById("cause").textContent);
  if (pressed) return; // A zoom or a selection is being dragged, and the next update will do.
  const before = data.live, patch = new Patch();
  data = dataOf(newer);
  arrange(newer);
  keepingPlace(() => patch.apply(document.getElementById("page"), newer.getElementById("page")));
  [held, document.title] = [patch.held, newer.title];
  if (data.live !== before) changedAt = new Date();
  await drawAll();
}

async function follow() {
  const started = performance.now(), late = setTimeout(tell, LATE_MS, "Its server is slow to answer.");
  try {
    if (document.hidden) {
      tell("It is catching up.");
    } else {
      await update();
      answeredAt = new Date();
      tell();
    }
  } catch (error) {
    tell(error.message);
  }
  clearTimeout(late);
  // The server shares its processors with the ranks, so a page that is costly to make is asked for less often.
  setTimeout(follow, Math.min(Math.max(PAUSE_MS, 5 * (performance.now() - started)), LONGEST_PAUSE_MS));
}

// A menu, a scroll bar or another window may take the release of a button, so any later move also ends the press.
for (const kind of ["pointerdown", "pointermove", "pointerup", "pointercancel", "blur"]) {
  addEventListener(kind, (event) => (pressed = Boolean(event.buttons & 1) && !event.target.closest?.("select")), kind !== "blur");
}
addEventListener("pointermove", (event) => (pointerY = event.pointerType === "mouse" ? event.clientY : null));
tell();
setTimeout(follow, PAUSE_MS);
