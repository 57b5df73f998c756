// A session's task DAG, with one row per wave. CSS positions the nodes, and the edges are SVG
// paths between their measured positions.

import { formatCount, formatLabel, formatStepDuration } from "../../components/format.js";
import { createKeyedList, createSlot } from "../../components/rendering.js";
import { getStatusVariant, renderStatusIcon } from "../../components/status.js";
import { h, setChildren, svg } from "../../dom.js";
import { getStepLabel } from "./runs.js";

// If a wave's nodes do not fit in one row at this width, the wave is rendered as a dense grid, and
// edges attach to the grid instead of its nodes.
const MIN_NODE_WIDTH_PX = 100;
const MAX_NODES_PER_WAVE = 300;
const PRIORITY_STATUSES = ["failed", "timed_out", "waiting", "running"];

/** Returns up to MAX_NODES_PER_WAVE of `nodes`, in order, preferring PRIORITY_STATUSES. */
function selectVisibleNodes(nodes) {
  if (nodes.length <= MAX_NODES_PER_WAVE) return nodes;
  const getPriority = (node) => Number(PRIORITY_STATUSES.includes(node.status));
  const visibleNodes = new Set(
    nodes.toSorted((a, b) => getPriority(b) - getPriority(a)).slice(0, MAX_NODES_PER_WAVE),
  );
  return nodes.filter((node) => visibleNodes.has(node));
}

function buildWaves(session, runHistory) {
  const buildPhaseNode = (id, dependencies) => ({
    id,
    dependencies,
    status: runHistory.getStatus(id) ?? (session.finished_at ? "skipped" : "pending"),
  });
  const planStepIds = runHistory.getStatus("@plan") ? ["@plan"] : [];
  const dependencyIds = new Set(session.tasks.flatMap((task) => task.depends_on));
  const buildTaskNode = (task) => ({
    id: task.id,
    status: task.status,
    dependencies: task.depends_on.length || task.id.endsWith("]") ? task.depends_on : planStepIds,
    durationText: formatStepDuration(task),
    retryLabel: task.rescues > 0 ? "rescued" : task.attempts > 1 && "retried",
  });
  const waves = [...Map.groupBy(session.tasks, (task) => task.wave)]
    .sort(([a], [b]) => a - b)
    .map(([waveIndex, tasks]) => ({
      name: `Wave ${waveIndex + 1}`,
      nodes: tasks.map(buildTaskNode),
      showsCount: true,
    }));
  const leafTaskIds = session.tasks
    .map((task) => task.id)
    .filter((id) => !dependencyIds.has(id) && !id.endsWith("]"));
  const finalNodes = [
    (waves.length || runHistory.getStatus("@synthesis")) &&
      buildPhaseNode("@synthesis", leafTaskIds),
    runHistory.getStatus("@validation") && buildPhaseNode("@validation", ["@synthesis"]),
  ].filter(Boolean);
  return [
    { name: "Start", nodes: planStepIds.map((id) => buildPhaseNode(id, [])) },
    ...waves,
    { name: "End", nodes: finalNodes },
  ].filter((wave) => wave.nodes.length);
}

function renderNode({ id, status, durationText, retryLabel }) {
  const hint = [
    status === "completed" && durationText ? durationText : formatLabel(status),
    retryLabel,
  ]
    .filter(Boolean)
    .join(" · ");
  const label = `${getStepLabel(id)}, ${formatLabel(status).toLowerCase()}${retryLabel ? `, ${retryLabel}` : ""}`;
  return h(
    `button.node.${getStatusVariant(status)}`,
    { "data-step": id, "data-status": status, "aria-label": label, title: label, tabindex: -1 },
    renderStatusIcon(status),
    h("span.grow", h("span.truncate", getStepLabel(id)), h("span.hint.truncate", hint)),
  );
}

function createWaveView(initialWave) {
  const labelSlot = createSlot(
    (name, hint) => [h("strong", name), hint && h("span.hint", hint)],
    ".wave-name",
  );
  const nodeList = createKeyedList(h(".nodes"), (node) => node.id, renderNode);
  const showMoreSlot = createSlot(
    (hiddenCount) =>
      hiddenCount > 0 &&
      h("button.tertiary", { onclick: showAllNodes }, `Show ${formatCount(hiddenCount)} more`),
  );
  const element = h(
    ".wave",
    { role: "group", "aria-label": initialWave.name },
    labelSlot,
    h(".stack.compact", nodeList, showMoreSlot),
  );
  let [wave, isExpanded] = [initialWave, false];
  function showAllNodes() {
    isExpanded = true;
    element.update(wave);
  }
  element.update = (latestWave) => {
    wave = latestWave;
    const visibleNodes = isExpanded ? wave.nodes : selectVisibleNodes(wave.nodes);
    const completedCount = wave.nodes.filter((node) => node.status === "completed").length;
    labelSlot.update(
      wave.name,
      wave.showsCount && `${formatCount(completedCount)} of ${formatCount(wave.nodes.length)}`,
    );
    nodeList.update(visibleNodes);
    showMoreSlot.update(wave.nodes.length - visibleNodes.length);
    return element;
  };
  return element.update(initialWave);
}

const getBounds = ({ offsetLeft: x, offsetTop: y, offsetWidth: width, offsetHeight: height }) => ({
  x,
  y,
  width,
  height,
});

function buildEdgePath(source, target) {
  if (source.y === target.y)
    return `M${source.x + source.width} ${source.y + source.height / 2}H${target.x}`;
  const [x1, y1, x2, y2] = [
    source.x + source.width / 2,
    source.y + source.height,
    target.x + target.width / 2,
    target.y,
  ];
  return `M${x1} ${y1}C${x1} ${(y1 + y2) / 2} ${x2} ${(y1 + y2) / 2} ${x2} ${y2}`;
}

/** Returns the node that `key` moves focus to. The graph is one tab stop (roving tabindex). */
function findFocusTarget(buttons, currentButton, key) {
  const index = buttons.indexOf(currentButton);
  const verticalDirection = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (!verticalDirection)
    return buttons[
      { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: buttons.length - 1 }[key]
    ];
  const getDistance = (button) =>
    Math.abs(button.offsetTop - currentButton.offsetTop) * 1000 +
    Math.abs(button.offsetLeft - currentButton.offsetLeft);
  return buttons
    .filter((button) => (button.offsetTop - currentButton.offsetTop) * verticalDirection > 0)
    .sort((a, b) => getDistance(a) - getDistance(b))[0];
}

/** `onSelect` receives the step ID of a clicked node. */
export function createGraph(onSelect) {
  const [edgeLayer, waveList] = [
    svg("svg.edges", { "aria-hidden": true }),
    createKeyedList(h(".waves"), (wave) => wave.name, createWaveView),
  ];
  const getTargetStep = ({ target }) => target.closest(".node")?.dataset.step;
  const getNodeButtons = () => [...waveList.querySelectorAll(".node")];
  let [edges, hoveredStep, selectedStep, lastFocusedStep] = [[], null, null, null];

  /** Updates the dense layout, the edges, the highlighted nodes and the tab stop. */
  function refreshLayout() {
    const buttonsByStep = new Map(getNodeButtons().map((button) => [button.dataset.step, button]));
    const activeStep =
      hoveredStep ?? (waveList.contains(document.activeElement) ? lastFocusedStep : selectedStep);
    const visibleEdges = edges.filter((edge) => edge.every((id) => buttonsByStep.has(id)));
    const highlightedEdges = visibleEdges.filter((edge) => edge.includes(activeStep));
    for (const row of waveList.querySelectorAll(".nodes"))
      row.classList.toggle("dense", row.children.length * MIN_NODE_WIDTH_PX > row.offsetWidth);
    const boundsByStep = new Map(
      [...buttonsByStep].map(([id, button]) => [id, getBounds(button.closest(".dense") ?? button)]),
    );
    const renderEdges = (selector, pathEdges) =>
      svg(selector, {
        d: [
          ...new Set(
            pathEdges.map(([source, target]) =>
              buildEdgePath(boundsByStep.get(source), boundsByStep.get(target)),
            ),
          ),
        ].join(""),
      });
    setChildren(
      edgeLayer,
      renderEdges("path", visibleEdges),
      renderEdges("path.highlighted", highlightedEdges),
    );
    const [highlightedSteps, tabStopStep] = [
      new Set(highlightedEdges.flat()),
      buttonsByStep.has(lastFocusedStep) ? lastFocusedStep : buttonsByStep.keys().next().value,
    ];
    for (const [id, button] of buttonsByStep) {
      button.classList.toggle("highlighted", highlightedSteps.has(id));
      button.classList.toggle("selected", id === selectedStep);
      button.tabIndex = id === tabStopStep ? 0 : -1;
    }
  }

  function setHoveredStep(step) {
    if (hoveredStep === (hoveredStep = step ?? null)) return;
    refreshLayout();
  }

  function onkeydown(event) {
    const nextButton =
      getTargetStep(event) &&
      !event.altKey &&
      findFocusTarget(getNodeButtons(), event.target, event.key);
    if (!nextButton) return;
    event.preventDefault();
    nextButton.focus();
  }

  const element = h(
    ".graph",
    {
      onclick: (event) => getTargetStep(event) && onSelect(getTargetStep(event)),
      onpointerover: (event) => setHoveredStep(getTargetStep(event)),
      onpointerleave: () => setHoveredStep(null),
      onfocusin(event) {
        lastFocusedStep = getTargetStep(event);
        refreshLayout();
      },
      onfocusout: () => requestAnimationFrame(refreshLayout),
      onkeydown,
    },
    edgeLayer,
    waveList,
  );
  new ResizeObserver(() => requestAnimationFrame(refreshLayout)).observe(element);
  element.update = (session, runHistory) => {
    const waves = buildWaves(session, runHistory);
    edges = waves.flatMap((wave) =>
      wave.nodes.flatMap((node) =>
        node.dependencies.map((dependencyId) => [dependencyId, node.id]),
      ),
    );
    waveList.update(
      waves.map((wave) => ({
        ...wave,
        nodes: wave.nodes.map(({ dependencies, ...node }) => node),
      })),
    );
    element.hidden = !waves.length;
    refreshLayout();
  };
  element.selectStep = (step) => {
    selectedStep = step;
    refreshLayout();
  };
  element.focusStep = (step) =>
    getNodeButtons()
      .find((button) => button.dataset.step === step)
      ?.focus();
  return element;
}
