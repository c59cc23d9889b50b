// Computes the top-to-bottom layout of a workflow graph.
//
// The steps of one list form a block. A step's row is the length of the longest path from the block's first step.
// A group is sized to fit its children. An arrow that skips a row uses a lane to the right of its block, and an
// "on failure" arrow uses a lane at the left edge of the graph.

const STEP_SIZE = { width: 208, height: 54 };
const END_NODE_SIZE = { width: 64, height: 24 };
const [ROW_GAP, COLUMN_GAP, PADDING, TITLE_HEIGHT, LANE_WIDTH, MARGIN] = [38, 20, 14, 32, 16, 8];

const sumWithGaps = (items, getSize, gap) => items.reduce((sum, item) => sum + getSize(item) + gap, -gap);
const getCenterX = (box) => box.x + box.width / 2;
const getBottomY = (box) => box.y + box.height;

/** Returns {width, height, boxes, arrows}. Each box has its `node` and precedes the boxes nested in it. */
export function computeLayout({ nodes, edges }) {
  const forwardEdges = edges.filter((edge) => edge.label !== "on failure");
  const backwardEdges = edges.filter((edge) => edge.label === "on failure");
  const getChildNodes = (id) => nodes.filter((node) => node.inside === id);
  const createEndBox = (kind) => ({ node: { kind }, ...END_NODE_SIZE, blocks: [] });

  function measureNode(node) {
    const childNodes = getChildNodes(node.id);
    if (!childNodes.length) return { node, ...STEP_SIZE, blocks: [] };
    const blocks =
      node.kind === "parallel" ? childNodes.map((branch) => measureBlock([branch])) : [measureBlock(childNodes)];
    const width = sumWithGaps(blocks, (childBlock) => childBlock.width, COLUMN_GAP) + 2 * PADDING;
    return {
      node,
      blocks,
      width,
      height: Math.max(...blocks.map((childBlock) => childBlock.height)) + TITLE_HEIGHT + PADDING,
    };
  }

  function measureBlock(members, isOutermost) {
    const boxes = new Map(members.map((node) => [node.id, measureNode(node)]));
    const exits = forwardEdges.filter((edge) => boxes.has(edge.source));
    if (isOutermost || exits.filter((edge) => edge.target === null).length > 1) boxes.set(null, createEndBox("end"));
    const links = exits
      .filter((edge) => boxes.has(edge.target))
      .map((edge) => ({ from: boxes.get(edge.source), to: boxes.get(edge.target), label: edge.label }));
    const rows = groupIntoRows([...boxes.values()], links);
    const lanes = links.filter(({ from, to }) => to.row - from.row > 1);
    const contentWidth = Math.max(...rows.map((row) => sumWithGaps(row, (box) => box.width, COLUMN_GAP)));
    const height = sumWithGaps(rows, (row) => Math.max(...row.map((box) => box.height)), ROW_GAP);
    return { rows, links, lanes, contentWidth, width: contentWidth + lanes.length * LANE_WIDTH, height };
  }

  const rootBlock = measureBlock(getChildNodes(null), true);
  const left = MARGIN + backwardEdges.length * LANE_WIDTH;
  const top = backwardEdges.length ? ROW_GAP : MARGIN;
  const layout = {
    width: left + rootBlock.width + MARGIN,
    height: top + rootBlock.height + MARGIN,
    boxes: [],
    arrows: [],
  };
  positionBlock(rootBlock, left, top, layout);
  const box = (id) => layout.boxes.find((candidate) => candidate.node.id === id);
  layout.arrows.push(
    ...backwardEdges.map((edge, index) =>
      routeBackwardArrow(box(edge.source), box(edge.target), MARGIN + index * LANE_WIDTH),
    ),
  );
  return layout;
}

function groupIntoRows(boxes, links) {
  function getRowIndex(box) {
    box.row ??= Math.max(-1, ...links.filter(({ to }) => to === box).map(({ from }) => getRowIndex(from))) + 1;
    return box.row;
  }
  const rows = [];
  for (const box of boxes) {
    const rowIndex = getRowIndex(box);
    rows[rowIndex] ??= [];
    rows[rowIndex].push(box);
  }
  return rows;
}

function positionBlock({ rows, links, lanes, contentWidth }, left, top, layout) {
  for (const row of rows) {
    const rowBottom = top + Math.max(...row.map((box) => box.height));
    let x = left + (contentWidth - sumWithGaps(row, (box) => box.width, COLUMN_GAP)) / 2;
    for (const box of row) {
      layout.boxes.push(Object.assign(box, { x, y: top, rowBottom }));
      let blockLeft = x + PADDING;
      for (const block of box.blocks) {
        positionBlock(block, blockLeft, top + TITLE_HEIGHT, layout);
        blockLeft += block.width + COLUMN_GAP;
      }
      x += box.width + COLUMN_GAP;
    }
    top = rowBottom + ROW_GAP;
  }
  for (const link of links) {
    layout.arrows.push(
      routeArrow(link, lanes.includes(link) && left + contentWidth + (lanes.indexOf(link) + 1) * LANE_WIDTH),
    );
  }
}

function routeArrow({ from, to, label }, laneX) {
  const offsetX = laneX ? 40 : label ? 40 * Math.sign(getCenterX(to) - getCenterX(from)) : 0;
  const [x, above] = [getCenterX(from) + offsetX, to.y - 16];
  const turns = laneX
    ? [
        [x, from.rowBottom + 14],
        [laneX, from.rowBottom + 14],
        [laneX, above],
      ]
    : [[x, above]];
  const points = [[x, getBottomY(from)], ...turns, [getCenterX(to), above], [getCenterX(to), to.y - 1]];
  return { from, to, label, points, labelAt: [x + 6, getBottomY(from) + (laneX ? 11 : 14)] };
}

function routeBackwardArrow(from, to, laneX) {
  const [startX, below, above, endX] = [from.x + 18, from.rowBottom + 12, to.y - 18, to.x + 18];
  const points = [
    [startX, getBottomY(from)],
    [startX, below],
    [laneX, below],
    [laneX, above],
    [endX, above],
    [endX, to.y - 1],
  ];
  return { from, to, label: "on failure", isBack: true, points, labelAt: [startX + 6, getBottomY(from) + 13] };
}
