// Asks the host how it is, and draws the page.

import { Trends } from "./charts.js";
import * as many from "./databases.js";
import { choices, h, named, patch } from "./dom.js";
import { duration } from "./format.js";
import * as host from "./host.js";
import { copies, deadLetters, history as pluginHistory, snapshots } from "./lists.js";
import { figures, picture } from "./picture.js";
import { card, cards, problems } from "./problems.js";

const POLL_MS = 2000;
/** The host adds to the hour this often, and a rate is the mean over as long. */
const READING_MS = 10_000;

/** The last few overviews, oldest first. */
let recent = [];
let [hour, letters] = [{ times: [], parts: {} }, []];
let [answered, hourRead] = [0, 0];
/** Why the last request failed, and why the token is asked for. */
let [failure, lockedOut] = [null, null];
let [timer, round] = [null, 0];

async function poll() {
  const own = ++round;
  clearTimeout(timer);
  if (!host.hasToken()) return draw();
  try {
    const overview = await host.read("overview");
    if (Date.now() - hourRead >= READING_MS) [hour, hourRead] = [await host.read("hour"), Date.now()];
    letters = overview.status.dead_letters > 0 && !overview.status.units ? await host.read("letters") : [];
    if (own !== round) return;
    recent = [...recent.filter(({ now }) => overview.now - now <= READING_MS), overview];
    [failure, answered] = [null, Date.now()];
  } catch (error) {
    if (own !== round) return;
    failure = error;
    if (error instanceof host.Unauthorized) {
      host.forgetToken();
      lockedOut = "The host doesn't know that token. It makes a new one at each start.";
      [recent, hourRead, failure] = [[], 0, null];
    }
  }
  timer = setTimeout(poll, document.hidden ? READING_MS : POLL_MS);
  draw();
}

async function signIn(text) {
  try {
    await host.signIn(text);
  } catch (error) {
    const isWrong = error instanceof host.Unauthorized;
    lockedOut = isWrong ? "That no longer works. An address works once, within ten minutes." : "The host did not answer.";
  }
  poll();
}

function start() {
  const fragment = location.hash;
  if (!fragment.startsWith("#ticket=")) return poll();
  history.replaceState(null, "", location.pathname);
  signIn(fragment);
}

function locked() {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.elements.secret.value);
    event.target.reset();
  };
  return h(
    "form.locked",
    { onsubmit },
    h("h2", {}, "This page needs the host's token"),
    lockedOut && h("p.failure", { role: "alert" }, lockedOut),
    h("p", {}, "On the host's machine, run: ", h("code.command", {}, "lsnpipe open PIPELINE")),
    h("label", { for: "secret" }, "Or paste the address that it prints, or the state folder's admin-token"),
    h("div", {}, h("input", { id: "secret", type: "password", autocomplete: "off", required: "" }), h("button.primary", {}, "Open")),
  );
}

function gone(label = "PIPELINE") {
  const isRefusal = failure instanceof host.Refused;
  return {
    key: "gone",
    level: "bad",
    title: isRefusal ? "The host can't report" : "The host has gone",
    when: answered > 0 && `last heard from ${duration(Date.now() - answered)} ago`,
    cause: [
      isRefusal ? failure.message : "It has stopped, or can't be reached from here.",
      answered > 0 && " What follows is how it last stood.",
    ],
    remedy: `See how it is: lsnpipe status ${label}\nOnce it runs again: lsnpipe open ${label}`,
  };
}

function content(overview) {
  if (!host.hasToken()) return [null, locked()];
  if (!overview) return failure ? [gone(), cards([gone()])] : [null, h("p.empty", {}, "Asking the host…")];
  const { unit, units } = overview.status;
  // The hour's plugins and sinks are those of all databases together.
  const trends = new Trends(unit ? { ...hour, parts: { database: hour.parts.database } } : hour, recent);
  const [found, drawn] = units ? [many.problems(overview), many.merged(overview)] : [problems(overview, trends), overview];
  const sections = [
    failure && found[0].level === "good" ? null : cards(found),
    figures(drawn, trends),
    picture(drawn, trends),
    snapshots(drawn),
    units ? many.databases(overview) : copies(overview),
    pluginHistory(overview),
    !units && deadLetters(overview, letters),
  ];
  const lost = failure && gone(overview.label);
  return [lost || found[0], [lost && h("section.problems", {}, card(lost)), h("fieldset", { disabled: failure && "" }, sections)]];
}

function draw() {
  const overview = recent.at(-1);
  const [worst, main] = content(overview);
  const [name, unit] = [overview?.status.name, host.shownUnit()];
  const liveness = h("span.badge", { "data-state": failure ? "paused" : "running" }, failure ? "no answer" : "live");
  patch(document.getElementById("page"), [
    h(
      "header.top",
      {},
      h("img", { src: "page/icon.svg", alt: "", width: 24, height: 24 }),
      h("h1", {}, h("span.muted", {}, "lsnpipe"), name && [" ", named(name)], unit && [" · ", named(unit)]),
      unit && many.back(),
      overview && liveness,
    ),
    h("main", {}, main),
  ]);
  const trouble = worst?.level === "good" ? "" : (worst?.title ?? "");
  const announcement = document.getElementById("announcement");
  // By its key, since a title that counts down would be read aloud at every poll.
  if (announcement.dataset.of !== worst?.key) [announcement.dataset.of, announcement.textContent] = [worst?.key, trouble];
  document.title = [trouble && `⚠ ${worst.level === "bad" ? "Needs you" : "Warning"}`, name, "lsnpipe"].filter(Boolean).join(" · ");
}

addEventListener("choice", draw);
addEventListener("unit", ({ detail }) => {
  host.showUnit(detail);
  [recent, letters, failure] = [[], [], null];
  // What was revealed of one database's dead letters must not be shown as another's.
  choices.clear();
  draw();
  poll();
});
addEventListener("changed", poll);
addEventListener("hashchange", start);
document.addEventListener("visibilitychange", () => document.hidden || poll());
start();
