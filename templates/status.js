// Keeps the page current by fetching it again. Without this it still works, as a form.
const search = document.getElementById("search");
let newest = 0;

async function refresh(isAsked) {
  const ticket = ++newest;
  let fresh = null;
  try {
    // Built from parts, because `fetch` refuses a URL that holds a login.
    const url = `${location.origin}${location.pathname}${location.search}`;
    const reply = await fetch(url, { signal: AbortSignal.timeout(10000) });
    fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  } catch {
    // Reported below.
  }
  if (ticket !== newest) return;
  document.getElementById("lost").hidden = Boolean(fresh?.getElementById("now"));
  for (const part of document.querySelectorAll("[data-live]")) {
    const replacement = fresh?.getElementById(part.id);
    const selection = getSelection();
    const isBeingCopied = !selection.isCollapsed && part.contains(selection.anchorNode);
    // Replacing a part takes the keyboard's focus out of it.
    const hasFocus = !isAsked && part.querySelector(":focus-visible");
    if (replacement && !isBeingCopied && !hasFocus) part.replaceWith(replacement);
  }
}

async function keepFresh() {
  if (!document.hidden) await refresh(false);
  setTimeout(keepFresh, 2000);
}

search.addEventListener("input", () => {
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(search.form))}`);
  refresh(true);
});

document.addEventListener("click", ({ target }) => {
  if (!target.matches(".copy button")) return;
  // `navigator.clipboard` is missing over plain HTTP.
  getSelection().selectAllChildren(target.previousElementSibling);
  if (document.execCommand("copy")) {
    getSelection().removeAllRanges();
    target.textContent = "Copied";
  }
});

setTimeout(keepFresh, 2000);
