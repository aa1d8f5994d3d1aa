"use strict";
const [filter, live, matches, stale] = ["filter", "live", "matches", "stale"].map((id) => document.getElementById(id));
const REFRESH_MS = 10000;

// A row stays if it has every word.
function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  let total = 0;
  for (const section of document.querySelectorAll("section")) {
    let shown = 0;
    for (const row of section.querySelector("tbody").rows) {
      row.words ??= Array.from(row.cells, (cell) => cell.textContent).join(" ").toLowerCase();
      row.hidden = !words.every((word) => row.words.includes(word));
      shown += !row.hidden;
    }
    section.hidden = shown === 0;
    total += shown;
  }
  const summary = words.length ? `${total} ${total === 1 ? "match" : "matches"}` : "";
  // Screen readers announce every write.
  if (matches.textContent !== summary) matches.textContent = summary;
}

async function refresh() {
  // Not location.href: fetch refuses a URL that has a password in it.
  const reply = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(REFRESH_MS) });
  if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  const focused = document.activeElement;
  const focusedSection = focused.matches(".rows") && focused.parentElement.id;
  const scrolled = Array.from(document.querySelectorAll(".rows"), (it) => [it.parentElement.id, it.scrollLeft, it.scrollTop]);
  document.title = fresh.title;
  for (const part of ["#heading", "main"]) document.querySelector(part).replaceWith(fresh.querySelector(part));
  applyFilter();
  for (const [id, left, top] of scrolled) document.querySelector(`#${id} .rows`)?.scrollTo(left, top);
  const again = focusedSection ? document.querySelector(`#${focusedSection} .rows`) : document.getElementById(focused.id);
  again?.focus({ preventScroll: true });
}

async function tick() {
  // Replacing the rows would drop what somebody is about to copy.
  const isSelecting = !getSelection().isCollapsed;
  if (live.checked && !document.hidden && !isSelecting) {
    const problem = await refresh().then(() => "", (error) => `This page is out of date: ${error.message}.`);
    if (stale.textContent !== problem) stale.textContent = problem;
  }
  setTimeout(tick, REFRESH_MS);
}

filter.value = new URLSearchParams(location.search).get("q") ?? "";
filter.addEventListener("input", applyFilter);
document.getElementById("controls").hidden = false;
applyFilter();
setTimeout(tick, REFRESH_MS);
