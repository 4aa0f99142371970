// The tree as an icicle chart: a row for each prompt, and one tall block for a prefix that several share.

import { element, percent, quotation, sum, update, whole } from "./page.js";

const MAX_BLOCKS = 80; // each adds at most one row
const MAX_ROW_PIXELS = 34;
const LINE_PIXELS = 16;
const MIN_ROW_PIXELS = LINE_PIXELS + 4; // so that each row has its text, and more rows scroll

const isPinnedOrInUse = (block) => block.pinned || block.requests > 0;
// By the square root, so that a short question can be read beside a long document.
const lengthOf = (block) => Math.sqrt(Math.max(1, block.end - block.start));

/** The `chosen` and the largest blocks under `top`, as a tree. A block's other children become one `rest` row. */
function visibleTree(snapshot, top, chosen) {
  const rank = (block) => 2 * chosen.has(block.id) + isPinnedOrInUse(block);
  const root = { weight: top?.weight ?? snapshot.tokens, start: 0, end: 0, children: [] };
  const shown = new Map([[top ? "top" : null, root]]);
  for (const block of snapshot.blocks.toSorted((a, b) => rank(b) - rank(a) || b.weight - a.weight)) {
    const parent = shown.get(block === top ? "top" : block.parent);
    if (!parent || shown.size > MAX_BLOCKS) continue;
    shown.set(block.id, { ...block, children: [] });
    parent.children.push(shown.get(block.id));
  }
  const typical = sum([...shown.values()], lengthOf) / shown.size;
  for (const block of shown.values()) {
    const rest = block.weight - (block.end - block.start) - sum(block.children, (child) => child.weight);
    // An order that does not depend on what is running keeps the chart from jumping.
    block.children.sort((a, b) => b.weight - a.weight || a.id - b.id);
    if (rest > 0) block.children.push({ id: `rest ${block.id}`, rest, start: 0, end: typical ** 2, children: [] });
  }
  return root;
}

/** Gives each block its `left`, `row` and `rows`, and lists it. Returns the rows of them all. */
function layOut(blocks, left, firstRow, placed) {
  let row = firstRow;
  for (const block of blocks) {
    placed.push(Object.assign(block, { left, row }));
    block.rows = Math.max(1, layOut(block.children, left + lengthOf(block), row, placed));
    row += block.rows;
  }
  return row - firstRow;
}

function contents(block, widthPixels, heightPixels, selectionEnd) {
  const lines = Math.floor((heightPixels - 4) / LINE_PIXELS);
  const style = { webkitLineClamp: widthPixels > 120 ? lines : 1 };
  const texts = block.rest
    ? [quotation(`${whole(block.rest)} more tokens`, style)]
    : [element("b", {}, whole(block.end - block.start)), widthPixels > 76 && quotation(block.quote, style)];
  const label = widthPixels > 40 && element("span", {}, ...texts);
  if (block.rest) return [label];
  const share = (position) => percent((position - block.start) / (block.end - block.start));
  return [
    block.frontier < block.end && block.requests > 0 && element("i", { className: "unwritten", style: { left: share(block.frontier) } }),
    ...block.checkpoints.map((position) => element("i", { className: "checkpoint", style: { left: share(position) } })),
    label,
    selectionEnd < block.end && element("i", { className: "unselected", style: { left: share(selectionEnd) } }),
  ];
}

/** A block and those above it, by id. */
function ancestry(snapshot, id) {
  const blocks = new Map();
  for (const block of snapshot.blocks.toReversed()) {
    if (block.id !== id) continue;
    blocks.set(id, block);
    id = block.parent;
  }
  return blocks;
}

/**
 * Blocks keep their elements between renders, and so their focus.
 * `selection` runs from `start` to `end`, which lies in its `holder`. Since it was made, blocks may have split or grown.
 */
export function renderIcicle(container, snapshot, top, selection) {
  const placed = [];
  const toSelection = ancestry(snapshot, selection?.holder.id);
  const toFocus = ancestry(snapshot, container.contains(document.activeElement) && Number(document.activeElement.value));
  const rows = layOut(visibleTree(snapshot, top, new Map([...toSelection, ...toFocus])).children, 0, 0, placed);
  const length = Math.max(...placed.map((block) => block.left + lengthOf(block)));
  const rowPixels = Math.max(MIN_ROW_PIXELS, Math.min(container.clientHeight / rows, MAX_ROW_PIXELS));
  const fullWidth = container.clientWidth;
  const unused = new Map([...container.children].map((button) => [button.value, button]));
  for (const block of placed) {
    const id = String(block.id);
    const button = unused.get(id) ?? container.appendChild(element("button", { value: id, disabled: !!block.rest }));
    const [width, height] = [lengthOf(block) / length, block.rows * rowPixels];
    const selected = toSelection.has(block.id) && block.end > selection.start;
    const marks = { rest: block.rest, pinned: block.pinned, held: block.requests, selected };
    unused.delete(id);
    button.className = ["block", block.tier ?? "", ...Object.keys(marks).filter((name) => marks[name])].join(" ");
    button.title = block.rest ? `${whole(block.rest)} more tokens` : `${describe(block)}\n\u2068${block.quote}\u2069`;
    Object.assign(button.style, {
      left: percent(block.left / length),
      width: percent(width),
      top: `${block.row * rowPixels}px`,
      height: `${height}px`,
    });
    update(button, ...contents(block, width * fullWidth, height, selected ? selection.end : block.end));
  }
  unused.forEach((button) => button.remove());
}

export function describe(block) {
  return [
    `Tokens ${whole(block.start)} to ${whole(block.end)}`,
    { device: "on the device", host: "on the host", nowhere: "not in memory", gone: "no longer cached" }[block.tier],
    block.pinned && "pinned",
    block.requests > 0 && "in use",
    block.salted && "under a cache_salt",
  ].filter(Boolean).join(" · ");
}
