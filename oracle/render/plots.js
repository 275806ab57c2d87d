"use strict";
// Plots as SVG. Text goes in as text nodes, never as markup.

const GRADES = ["accurate", "convention", "imprecise", "wrong"];
const MARKS = [null, "m0-4l4 4l-4 4l-4-4z", "m0-4l4 7h-8z", "m-4-4l8 8m0-8l-8 8"];
const INKS = ["#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#7b3fbf"];
const DASHES = ["none", "5 3", "7 2 2 2", "2 2"];
// A heat map's darkest shade is that of 10 to this power, in ULPs.
const DARKEST = 6;
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [400, 190, 50, 388, 26, 166];

function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const number = (value) => ({ inf: Infinity, "-inf": -Infinity, nan: NaN })[value] ?? value;
const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);
const stroke = (index) => ({ stroke: INKS[index % INKS.length], "stroke-dasharray": DASHES[index % DASHES.length] });

function brief(value, digits = 3) {
  const size = Math.abs(value), rounded = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e4) ? rounded.toExponential().replace("+", "") : String(rounded);
}

function roundNumbers(low, high) {
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return [0, 1, 2, 3, 4, 5].map((n) => (Math.ceil(low / step) + n) * step).filter((value) => value <= high);
}

// Ticks are [position, label].
function frame(parent, caption, xTicks, yTicks) {
  const svg = add(parent, "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": caption });
  add(svg, "text", { x: LEFT, y: 14, class: "caption" }, caption);
  for (const [x, label] of xTicks) {
    add(svg, "path", { d: `M${x} ${TOP}V${BOTTOM}`, class: "rule" });
    add(svg, "text", { x, y: BOTTOM + 15, "text-anchor": "middle" }, label);
  }
  for (const [y, label] of yTicks) {
    add(svg, "path", { d: `M${LEFT} ${y}H${RIGHT}`, class: "rule" });
    add(svg, "text", { x: LEFT - 6, y: y + 3, "text-anchor": "end" }, label);
  }
  return svg;
}

// A null among the points breaks the line.
function line(svg, points, attributes) {
  const steps = points.map((point, at) => (!point ? "" : points[at - 1] ? `L${point}` : `M${point}h0`));
  add(svg, "path", { d: steps.join(""), fill: "none", "stroke-linecap": "round", ...attributes });
}

function mark(svg, point, rank, hint) {
  if (MARKS[rank]) add(add(svg, "path", { d: `M${point}${MARKS[rank]}`, class: `mark ${GRADES[rank]}` }), "title", {}, hint);
}

function ring(svg, [cx, cy], index) {
  add(svg, "circle", { cx, cy, r: 1.5 + 1.5 * Math.min(index, 3), fill: "none", stroke: stroke(index).stroke });
}

function drawKey(parent, backends, indexOf) {
  const entry = (label) => {
    const span = add(parent, "span", { class: "key" }), svg = add(span, "svg", { viewBox: "0 0 30 14" });
    span.append(` ${label} `);
    return svg;
  };
  for (const backend of backends) {
    const svg = entry(backend);
    line(svg, [[0, 7], [30, 7]], stroke(indexOf(backend)));
    ring(svg, [15, 7], indexOf(backend));
  }
  for (const rank of [1, 2, 3]) mark(entry(GRADES[rank]), [15, 7], rank, GRADES[rank]);
}

// The bins of the input: where each is drawn, their ticks, and a point's hint.
function binAxis({ exponents, steps }) {
  const zero = exponents.length + 1, x = scale(0, 2 * zero, LEFT, RIGHT), ticks = [[x(zero), "0"]];
  for (const exponent of [-8, 0, 7, 40]) {
    const offset = exponents.indexOf(exponent) + 1.5, size = brief(2 ** exponent, exponent === 7 ? 3 : 1);
    ticks.push([x(zero + offset), size], [x(zero - offset), `-${size}`]);
  }
  const sizes = [0, ...exponents.map((exponent) => 2 ** exponent), Infinity];
  const ulps = (level) => (level < 0 ? Infinity : 2 ** (level / steps) - 1);
  const hint = (backend, bin, level) => {
    const step = Math.abs(bin - zero), sign = Math.sign(bin - zero);
    const inputs = step ? `${brief(sign * sizes[step - 1])} to ${brief(sign * sizes[step])}` : "0";
    return `${backend} at ${inputs}: about ${brief(ulps(level), 2)} ULPs`;
  };
  return { x, ticks, ulps, hint };
}

function drawErrors(parent, caption, curves, data, indexOf) {
  const { x, ticks, ulps, hint } = binAxis(data);
  const largest = Math.max(...curves.flatMap((curve) => curve.errors.map(ulps)));
  const decades = Math.min(Math.max(2, Math.ceil(Math.log10(1 + largest))), 20);
  const height = scale(0, decades, BOTTOM, TOP), y = (error) => height(Math.min(Math.log10(1 + error), decades));
  const yTicks = [[BOTTOM, "0"]];
  for (let power = decades; power > 0; power -= Math.ceil(decades / 4)) {
    yTicks.push([y(10 ** power), (power === decades && largest > 10 ** power ? "≥" : "") + brief(10 ** power)]);
  }
  const svg = frame(parent, caption, ticks, yTicks);
  for (const { run: [backend], errors, ranks } of curves) {
    const points = errors.map((level, bin) => (ranks[bin] === " " ? null : [x(bin), y(ulps(level))]));
    line(svg, points, { ...stroke(indexOf(backend)), "stroke-width": 1.5 });
    points.forEach((point, bin) => mark(svg, point, ranks[bin], hint(backend, bin, errors[bin])));
  }
}

function drawHeatMap(parent, { run: [backend, , quantity], against, rows }, data) {
  const { x, ticks, ulps, hint } = binAxis(data), { levels } = data;
  const beyond = (at) => (at + 1 < levels.length ? `${levels[at]} to ${levels[at + 1]}` : `> ${levels[at]}`);
  const labels = [`< ${levels[0]}`, ...levels.flatMap((level, at) => [String(level), beyond(at)])];
  const tried = rows.flatMap((row, at) => (row ? [{ ...row, label: labels[at] }] : []));
  const width = x(1) - x(0), height = (BOTTOM - TOP) / tried.length, y = (at) => BOTTOM - (at + 0.5) * height;
  const svg = frame(parent, `${quantity} on ${backend}`, ticks, tried.map(({ label }, at) => [y(at), label]));
  svg.classList.add("heat");
  tried.forEach(({ errors, ranks, label }, at) => {
    const cells = errors.flatMap((level, bin) => (ranks[bin] === " " ? [] : [[bin, `${hint(backend, bin, level)}, ${against} ${label}`]]));
    for (const [bin, text] of cells) {
      const shade = 0.1 + 0.7 * Math.min(Math.log10(1 + ulps(errors[bin])) / DARKEST, 1);
      const box = { x: x(bin) - width / 2, y: y(at) - height / 2, width, height: height - 1, fill: INKS[0], opacity: shade };
      add(add(svg, "rect", box), "title", {}, text);
    }
    for (const [bin, text] of cells) mark(svg, [x(bin), y(at)], ranks[bin], text);
  });
}

function drawCloseUp(parent, caption, curves, indexOf) {
  const observed = (near) => near.exact.map((exact, at) => number(near.differing[at] ?? exact));
  const inputs = curves.flatMap(({ near }) => near.inputs);
  const results = curves.flatMap(({ near }) => [...near.exact.map(number), ...observed(near)]).filter(Number.isFinite);
  const [left, right] = [Math.min(...inputs), Math.max(...inputs)];
  let [low, high] = results.length ? [Math.min(...results), Math.max(...results)] : [0, 0];
  if (low === high) [low, high] = [low - 1, high + 1];
  [low, high] = [low - (high - low) / 16, high + (high - low) / 16];
  const x = scale(left, right, LEFT, RIGHT), height = scale(low, high, BOTTOM, TOP);
  const y = (value) => (Number.isFinite(value) ? height(value) : value < 0 ? BOTTOM : TOP);
  const ticks = (from, to, place) => roundNumbers(from, to).map((value) => [place(value), brief(value, 6)]);
  const svg = frame(parent, caption, ticks(left, right, x), ticks(low, high, y));
  for (const { near } of curves) {
    const settled = (exact, at) => Number.isFinite(exact) && GRADES[near.ranks[at]] !== "convention";
    line(svg, near.exact.map((exact, at) => (settled(exact, at) ? [x(near.inputs[at]), y(exact)] : null)), { class: "exact" });
  }
  for (const { run: [backend], near } of curves) {
    observed(near).forEach((value, at) => {
      const point = [x(near.inputs[at]), y(value)];
      ring(svg, point, indexOf(backend));
      mark(svg, point, near.ranks[at], `${backend} at ${near.inputs[at]}: ${value}, exact ${near.exact[at]}`);
    });
  }
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.set(keyOf(item), [...(groups.get(keyOf(item)) ?? []), item]);
  return groups;
}

function drawPlots(parent, curves, data, indexOf) {
  parent.replaceChildren();
  if (!curves.length) return;
  const section = (title, explanation) => {
    add(parent, "h3", {}, title);
    add(parent, "p", { class: "aside" }, explanation);
  };
  const panels = () => add(parent, "div", { class: "panels" });
  drawKey(add(parent, "p"), new Set(curves.map(({ run }) => run[0])), indexOf);
  const close = curves.filter(({ near }) => near?.inputs.length);
  for (const [title, own] of grouped(close, ({ run, near }) => `Along ${near.axis} in ${run[1]}${near.held && `, at ${near.held}`}`)) {
    section(title, "The grey line is exact. NaN and infinite results lie on the edge.");
    const row = panels();
    for (const [quantity, each] of grouped(own, ({ run }) => run[2])) drawCloseUp(row, quantity, each, indexOf);
  }
  section(
    "Error in ULPs against the input",
    "The worst point in each range of inputs, over all other arguments. Points without a mark are accurate. " +
      "A row of logits is measured from its maximum, and a regression's input from its target.",
  );
  for (const [dtype, own] of grouped(curves, ({ run }) => run[1])) {
    const row = panels();
    for (const [quantity, each] of grouped(own, ({ run }) => run[2])) drawErrors(row, `${quantity}, ${dtype}`, each, data, indexOf);
  }
  const maps = curves.filter(({ rows }) => rows.some(Boolean));
  for (const [title, own] of grouped(maps, ({ run, against }) => `Error over the input and ${against}, in ${run[1]}`)) {
    section(title, `The shade deepens with the error, up to 1e${DARKEST} ULPs. No point fell in a blank cell.`);
    for (const each of grouped(own, ({ run }) => run[0]).values()) {
      const row = panels();
      for (const curve of each) drawHeatMap(row, curve, data);
    }
  }
}
