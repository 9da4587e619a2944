// Fetches the page again and again, and replaces the sections that have changed.
"use strict";

const PAUSE_MS = 1000;
const TIMEOUT_MS = 10000;
// Each section as the server last sent it, by its id. The reader may since have unfolded or scrolled ours.
const sent = new Map();

function show(page) {
  const main = document.querySelector("main");
  const sections = [...page.querySelectorAll("main > section")].map((fresh) => {
    const shown = document.getElementById(fresh.id);
    const isSame = shown && sent.get(fresh.id) === fresh.outerHTML;
    sent.set(fresh.id, fresh.outerHTML);
    return isSame ? shown : replace(shown, fresh);
  });
  if (sections.some((section, index) => section !== main.children[index])) {
    main.replaceChildren(...sections);
  }
}

function replace(shown, fresh) {
  if (!shown) return fresh;
  const unfolded = [...shown.querySelectorAll("details")].map((details) => details.open);
  const scrolled = [...shown.querySelectorAll(".table")].map((table) => table.scrollLeft);
  shown.replaceWith(fresh);
  fresh.querySelectorAll("details").forEach((details, index) => (details.open = Boolean(unfolded[index])));
  fresh.querySelectorAll(".table").forEach((table, index) => (table.scrollLeft = scrolled[index] ?? 0));
  return fresh;
}

async function refresh() {
  const offline = document.getElementById("offline");
  if (!document.hidden) {
    try {
      const reply = await fetch(`/${location.search}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (reply.ok) show(new DOMParser().parseFromString(await reply.text(), "text/html"));
      offline.hidden = reply.ok;
    } catch {
      offline.hidden = false;
    }
  }
  setTimeout(refresh, PAUSE_MS);
}

setTimeout(refresh, PAUSE_MS);
