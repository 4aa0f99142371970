// The three charts: hit rate, time to first token, and prompt tokens by tier.

import { SOURCES, duration, element, find, percent, short, sum, update } from "./page.js";

const COLUMNS = 30;
const cached = (totals) => sum(SOURCES, totals);
const tokens = (totals) => cached(totals) + totals("computed");
const hitRate = (totals) => cached(totals) / tokens(totals);
const meanFirstToken = (totals) => totals("first_token_ms") / totals("requests") / 1000;
const totalsOf = (periods) => (name) => sum(periods, (period) => period[name]);
const roundPercent = (share) => `${Math.floor(1000 * share) / 10}%`;

export function renderCharts({ periods, period_seconds, capacity, stores }) {
  const seconds = period_seconds * Math.floor((periods[0]?.age ?? 0) / period_seconds / COLUMNS + 1);
  const columns = Array.from({ length: COLUMNS }, (_, index) =>
    totalsOf(periods.filter(({ age }) => Math.floor(age / seconds) === COLUMNS - 1 - index)),
  );
  const all = totalsOf(periods);
  const span = `last ${duration(seconds * COLUMNS)}`;
  const tiers = [...SOURCES.filter((name) => ({ host: capacity.host, ...stores })[name] ?? true), "computed"];
  const legend = tiers.map((className) => element("li", {}, element("i", { className }), className.replace("_", " ")));

  function renderChart(id, { value, format, note, stack, top, axis = [span, "now"] }) {
    const highest = top ?? Math.max(...columns.map((totals) => value(totals) || 0));
    const bars = columns.map((totals) => {
      const parts = totals("requests") ? stack(totals).filter(([, size]) => size) : [];
      const pieces = parts.map(([className, size]) => element("i", { className, style: { height: percent(size / highest) } }));
      return element("div", { title: totals("requests") ? format(value(totals)) : "" }, ...pieces);
    });
    update(
      find(`${id} > div`),
      element("p", { className: "figure" }, periods.length ? format(value(all)) : "–", element("small", {}, note)),
      element("div", { className: "chart" }, ...bars),
      element("div", { className: "axis" }, ...axis.map((label) => element("div", {}, label))),
    );
  }

  renderChart("#hit-rate", {
    value: hitRate,
    format: roundPercent,
    note: "of prompt tokens reused",
    stack: (totals) => [["device", hitRate(totals)], ["computed", 1 - hitRate(totals)]],
    top: 1,
  });
  renderChart("#first-token", {
    value: meanFirstToken,
    format: duration,
    note: `mean of ${short(all("requests"))} request${all("requests") === 1 ? "" : "s"}`,
    stack: (totals) => [["new", meanFirstToken(totals)]],
  });
  renderChart("#sources", {
    value: tokens,
    format: short,
    note: `of which ${short(all("computed"))} computed`,
    stack: (totals) => tiers.map((name) => [name, totals(name)]),
    axis: [element("ul", { className: "legend" }, ...legend)],
  });
}
