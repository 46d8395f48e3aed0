// The first view of a host with many databases. Each has a view of its own, where its problems can be mended.

import { badge, firstOf, h, named, search, section, table } from "./dom.js";
import { count, duration, sentence, some } from "./format.js";

const STATES = ["paused", "retrying", "running"];
const stateOf = (parts) => STATES.find((state) => parts.some((part) => part.state === state)) ?? "running";
const staleIn = (unit) => unit.copies.filter((copy) => copy.state === "stale").length;
const needsLook = (unit) => unit.problem !== null || staleIn(unit) > 0 || unit.dead_letters > 0;

function open(name, label = "Open") {
  const onclick = () => dispatchEvent(new CustomEvent("unit", { detail: name }));
  return h("button.action", { "data-key": `open ${name}`, title: `Open ${name ?? "all databases"}`, onclick }, label);
}

export const back = () => open(null, "All databases");

/** The overview as if one pipeline had all the tables, with each part in the worst state that it has anywhere. */
export function merged(overview) {
  const { units, source } = overview.status;
  const shared = units.flatMap((unit) => unit.parts).filter(({ kind }) => kind === "plugin" || kind === "sink");
  const alike = [...Map.groupBy(shared, ({ kind, name }) => `${kind} ${name}`).values()];
  const parts = [
    ...units.map((unit) => ({ kind: "database", name: unit.unit.name, state: stateOf(unit.parts) })),
    ...alike.map((all) => ({ ...all[0], state: stateOf(all) })),
  ];
  const [tables, copies] = [units.flatMap((unit) => Object.values(unit.source.tables)), units.flatMap((unit) => unit.copies)];
  return { ...overview, status: { ...overview.status, parts, copies, source: { ...source, tables } } };
}

function card(key, level, units, what, cause) {
  const names = units.map((unit) => unit.unit.name);
  const title = `${names.length === 1 ? `The database ${names[0]} has` : `${count(names.length)} databases have`} ${what}`;
  return { key, level, title, cause, buttons: names.slice(0, 3).map((name) => open(name, name)) };
}

export function problems({ status: { units, parts, health } }) {
  const likeness = ({ unit, problem }) => problem.replaceAll(unit.name, "").replace(/[0-9a-f:]{22}|\d+/g, "");
  const failing = [...Map.groupBy(units.filter((unit) => unit.problem !== null), likeness)].map(([key, alike]) => {
    const isBad = ["paused", "capture-stopped"].includes(alike[0].health);
    return card(key, isBad ? "bad" : "warn", alike, "a problem", sentence(alike[0].problem));
  });
  const [stale, rejecting] = [units.filter(staleIn), units.filter((unit) => unit.dead_letters > 0)];
  const found = [
    ...parts.filter((part) => !part.unit).map(({ kind, name, state, summary, remedy }) => ({
      key: kind,
      level: state === "paused" ? "bad" : "warn",
      title: `The ${kind} ${name} is ${state}`,
      cause: sentence(summary ?? "it failed"),
      remedy,
    })),
    ...failing,
    stale.length > 0 && card("stale", "warn", stale, "stale copies", "Their rows may be wrong until a resync."),
    rejecting.length > 0 && card("letters", "warn", rejecting, "dead letters", "A plugin or a target rejected them."),
  ].filter(Boolean);
  const title = { starting: "Starting", idle: "Up to date" }[health] ?? "Changes are flowing";
  const well = { key: "well", level: "good", title, cause: "Nothing needs you." };
  return found.length ? found.sort((a, b) => (b.level === "bad") - (a.level === "bad")) : [well];
}

export function databases({ status: { units } }) {
  const [box, matches] = search("Find by name");
  const found = units.filter((unit) => matches(unit.unit.name)).toSorted((a, b) => needsLook(b) - needsLook(a));
  const [shown, more] = firstOf("units", found, 10);
  const row = (unit) => {
    const [{ name }, lags] = [unit.unit, unit.sinks.flatMap((sink) => sink.freshness_seconds ?? [])];
    const notes = [
      staleIn(unit) > 0 && some(staleIn(unit), "stale copy", "stale copies"),
      unit.dead_letters > 0 && some(unit.dead_letters, "dead letter"),
    ];
    const lag = duration(lags.length ? Math.max(...lags) * 1000 : null);
    return [name, named(name), badge(stateOf(unit.parts)), lag, notes.filter(Boolean).join(", "), h("div.buttons", {}, open(name))];
  };
  return section(
    "Databases",
    h("div.filters", {}, box),
    shown.length > 0 ? table(["Database", "State", "Lag", "Notes", "Actions"], shown.map(row)) : h("p.empty", {}, "None."),
    more,
  );
}
