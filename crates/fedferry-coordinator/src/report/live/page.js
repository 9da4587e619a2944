// Asks for updates, and changes only what differs, so that the reader keeps her place, focus and selection.
"use strict";

const PAUSE_MS = 1000;
const TIMEOUT_MS = 10000;
// After this long without an update, the page shows its age.
const STALE_MS = 4000;
// The reader has set these, or we have.
const OWN_ATTRIBUTES = ["open", "style"];

const main = document.querySelector("main");
let updatedAt = Date.now();
// Since when some selected text has been kept from changing.
let heldSince = null;
let isHolding = false;

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function hold(node) {
  isHolding = true;
  node.parentElement.closest("[data-hash]")?.removeAttribute("data-hash");
}

function morph(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.TEXT_NODE) {
    morphAttributes(shown, fresh);
    morphChildren(shown, fresh);
  } else if (isSelected(shown)) {
    hold(shown);
  } else {
    shown.data = fresh.data;
  }
}

function morphAttributes(shown, fresh) {
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (OWN_ATTRIBUTES.includes(name) || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
}

function morphChildren(shown, fresh) {
  const unmatched = [...shown.childNodes];
  for (const child of [...fresh.childNodes]) {
    // A node without an id can only be the next one.
    const candidates = child.id ? unmatched : unmatched.slice(0, 1);
    const place = candidates.findIndex((node) => node.nodeName === child.nodeName && node.id === child.id);
    if (place < 0) {
      shown.insertBefore(child, unmatched[0] ?? null);
    } else {
      unmatched.splice(0, place).forEach((node) => node.remove());
      morph(unmatched.shift(), child);
    }
  }
  unmatched.forEach((node) => node.remove());
}

// The server has sent a stand-in for each part that we have, and for each chart that must wait its turn.
function fillIn(fresh) {
  for (const standIn of fresh.querySelectorAll("[data-kept]")) {
    const own = document.getElementById(standIn.id) ?? main.querySelector(`[data-hash="${standIn.dataset.kept}"]`);
    if (own) standIn.replaceWith(own.cloneNode(true));
    else standIn.remove();
  }
}

// What has once needed more room keeps it, so that nothing jumps back and forth.
function keepHeights() {
  const parts = [...main.querySelectorAll("#now .headline, #now tr, figure")];
  const heights = parts.map((part) => part.getBoundingClientRect().height);
  parts.forEach((part, index) => (part.style[part.matches("tr") ? "height" : "minHeight"] = `${heights[index]}px`));
}

function show(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html").body;
  fillIn(fresh);
  const isInView = (part) => part.getBoundingClientRect().bottom > 0;
  const anchor = [...main.querySelectorAll("h1, h2, p, figure, tr")].find(isInView);
  const before = anchor?.getBoundingClientRect().bottom;
  keepHeights();
  isHolding = false;
  morphChildren(main, fresh);
  heldSince = isHolding ? (heldSince ?? updatedAt) : null;
  updatedAt = Date.now();
  if (scrollY > 0 && anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().bottom - before);
}

function age(since) {
  const seconds = Math.round((Date.now() - since) / 1000);
  return seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
}

function showAge() {
  const banner = document.getElementById("offline");
  const isRunning = document.getElementById("now").dataset.state === "running";
  if (isRunning && Date.now() - updatedAt > STALE_MS) {
    banner.textContent = `The coordinator does not answer. This is how the job stood ${age(updatedAt)} ago.`;
  } else {
    banner.textContent = heldSince ? `The selected text is as it was ${age(heldSince)} ago.` : "";
  }
  banner.hidden = !banner.textContent;
}

async function update(turn) {
  const query = new URLSearchParams(location.search);
  query.set("has", [...main.querySelectorAll("[data-hash]")].map((part) => part.dataset.hash).join("-"));
  query.set("turn", turn);
  const serverWaits = document.hidden;
  if (serverWaits) query.set("wait", 1);
  const reply = await fetch(`/update?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!reply.ok) throw new Error(reply.statusText);
  show(await reply.text());
  return serverWaits;
}

// It goes on after the job's end, since a resumed job or a sweep's next run may take the same port.
async function follow() {
  for (let turn = 0, hasWaited = false; ; turn++) {
    if (!hasWaited) await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    hasWaited = await update(turn).catch(() => false);
    showAge();
  }
}

// A phone's window changes its height as one scrolls, so only a new width frees the kept room.
let width = innerWidth;
addEventListener("resize", () => {
  if (width !== innerWidth) main.querySelectorAll("[style]").forEach((part) => part.removeAttribute("style"));
  width = innerWidth;
});
setInterval(showAge, PAUSE_MS);
follow();
