// Keeps the count of waiting approvals current. Every page works without it.

const count = document.getElementById("waiting");
const arrivals = document.getElementById("arrivals");
const title = document.title;

async function look() {
  const answer = await fetch(new URL("../approvals/waiting", import.meta.url), { redirect: "error" });
  if (!answer.ok) return;
  const waiting = await answer.json();
  count.textContent = waiting.count;
  count.hidden = !waiting.count;
  document.title = waiting.count ? `(${waiting.count}) ${title}` : title;
  if (!arrivals || waiting.version === arrivals.dataset.version) return;
  // A queue that moved under the pointer could get the wrong request approved, so only an empty one reloads.
  if (document.querySelector(".approval")) arrivals.hidden = false;
  else location.replace(arrivals.href);
}

async function keepLooking() {
  await look().catch(() => {}); // the broker may be restarting
  setTimeout(keepLooking, 2000);
}

keepLooking();
