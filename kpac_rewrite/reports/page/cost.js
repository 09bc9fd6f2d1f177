// With --profile: where a run's added time goes, and what leaving functions out would buy.

const SHOWN_FILES = 8;
const points = (value, digits = 1) => value.toFixed(digits) + "%";

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
}

const fileNamed = (name) => files.find((file) => file.name === name);
const toProfiled = (name, { address }) => fragment({ ...filePlace(fileNamed(name)), at: hex(address) });

function sized(node, share) {
  node.style.width = 100 * share + "%";
  return node;
}

/** A file's bar, cut into its functions. The widest bar is `most`. */
function slices(file, most) {
  const parts = file.functions.map((each) => sized(el("a", {
    href: toProfiled(file.name, each), tabIndex: -1,
    className: `${each.exposes ? "exposing" : "harmless"}${each.traded ? " traded" : ""}`,
    title: present([`${each.name} adds ${points(each.added, 2)}`, each.exposes && "exposes stack memory",
      each.traded && "left out for the budget"]).join("; "),
  }, el("b", {}, each.name)), each.added / file.added));
  const rest = file.functions.reduce((left, each) => left - each.added, file.added);
  parts.push(sized(el("span", { className: "rest", title: `Others add ${points(rest, 2)}` }), rest / file.added));
  return sized(styled("div", "slices", parts), file.added / most);
}

function whereTimeGoes(run) {
  const sum = (list) => list.reduce((total, file) => total + file.added, 0);
  const others = run.files.slice(SHOWN_FILES);
  const rows = present([
    run.files.slice(0, SHOWN_FILES),
    others.length && { label: plural(others.length, "more file"), added: sum(others), functions: [] },
    { label: "In no function", added: run.overhead - sum(run.files), functions: [] },
  ]).filter((row) => row.added > 0);
  const most = Math.max(...rows.map((row) => row.added));
  const label = (row) => row.label ? faint(row.label)
    : el("a", { href: fragment(filePlace(fileNamed(row.name))), title: row.name }, row.name.split(/[/!]/).at(-1));
  const legend = present([["harmless", "exposes no stack memory"], ["exposing", "exposes some"], ["rest", "too small to show"]]
    .map(([style, text]) => el("li", {}, styled("i", style), text)));
  return el("figure", {},
    el("figcaption", {}, "Where the added time goes, by file and function"),
    styled("div", "shares", rows.map((row) => [label(row), el("span", {}, points(row.added)), slices(row, most)])),
    styled("ul", "legend", legend, report.profile.traded.length && el("li", {}, styled("i", "traded"), "left out")));
}

/** A few functions make most requests, so the number that is left out has a logarithmic scale. */
function curve(run) {
  const { budget, traded } = report.profile, { functions } = report.totals;
  const [left, right, top, bottom] = [36, 372, 10, 160];
  const last = Math.max(run.curve_with_exposed.at(-1)[0], traded.length, 10);
  const highest = Math.max(run.overhead, budget ?? 0, 1);
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(highest / 5))).find((n) => 5 * n >= highest);
  const ceiling = step * Math.ceil(highest / step);
  const x = (count) => left + (right - left) * Math.log1p(count) / Math.log1p(last);
  const y = (value) => bottom - (bottom - top) * Math.max(value, 0) / ceiling;
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  const line = (pairs, style) => svg("path", { class: style, d: "M" + pairs.map(([n, value]) => `${x(n)} ${y(value)}`).join("L") });
  const levels = Array.from({ length: Math.round(ceiling / step) + 1 }, (_, n) => Number((n * step).toPrecision(3)));
  const all = functions.protected + traded.length;
  const counts = [0, 10, 100, 1e3, 1e4, 1e5].filter((count) => count <= last);
  const [count, least] = run.curve.at(-1);
  const summary = `Without all ${plural(count, "function")} that it runs and that expose no stack memory, ${points(least)} remains.`;
  return el("figure", {},
    el("figcaption", {}, "Overhead against functions protected"),
    svg("svg", { viewBox: "0 0 400 208", role: "img", "aria-label": summary },
      levels.map((value) => [line([[0, value], [last, value]], ""), text(left - 5, y(value) + 4, "end", value + "%")]),
      counts.map((count) => [
        text(x(count), bottom + 15, "middle", percent(100 * Math.max(all - count, 0) / (functions.total || 1))),
        text(x(count), bottom + 29, "middle", number(count)),
      ]),
      text((left + right) / 2, bottom + 45, "middle", "share protected, and number left out"),
      line(run.curve_with_exposed, "exposing"), line(run.curve, "harmless"),
      budget !== null && [line([[0, budget], [last, budget]], "limit"), text(left + 4, y(budget) - 4, "start", "budget")],
      svg("circle", { cx: x(traded.length), cy: y(run.overhead_after), r: 4 }, svg("title", {}, "This report"))),
    styled("ul", "legend", el("li", {}, styled("i", "harmless"), "leaving out the unexposed"),
      el("li", {}, styled("i", "exposing"), "leaving out any")),
    faint(summary, "p"));
}

function tradedList() {
  const { traded, budget } = report.profile, exposed = traded.filter((each) => each.exposes).length;
  const item = (each) => el("li", {}, el("a", { href: toProfiled(each.file, each), className: "symbol" }, each.name),
    faint(` in ${each.file}`), each.exposes && [" ", styled("span", "label", "exposes stack memory")]);
  const list = el("ul", {});
  return traded.length && el("details", { ontoggle: () => list.firstChild ?? list.append(...traded.map(item)) },
    el("summary", {}, `${plural(traded.length, "function")} left out for a budget of ${budget}%, ${number(exposed)} with an exposed stack`),
    list);
}

function costSection() {
  if (!report.profile) return null;
  const { runs, traded } = report.profile, body = el("div", {});
  function draw(run) {
    const basis = run.source === "perf" ? "going by perf's samples"
      : run.source === "board" ? "in a model with a board's prices" : "in a model of a Raspberry Pi 4";
    body.replaceChildren(
      el("p", {}, "Hardening adds ", el("strong", {}, points(run.overhead_after)), " to the run time of ",
        el("code", {}, run.command), `, ${basis}.`, traded.length && ` With nothing left out it would add ${points(run.overhead)}.`),
      styled("div", "cost", whereTimeGoes(run), curve(run)));
  }
  const choice = runs.length > 1 && el("select", { ariaLabel: "Run", onchange: () => draw(runs[choice.selectedIndex]) },
    runs.map((run) => el("option", {}, `${points(run.overhead_after)}  ${run.command}`)));
  draw(runs[0]);
  return el("section", { id: "cost" }, el("h2", {}, "Cost"), choice, body, tradedList());
}
