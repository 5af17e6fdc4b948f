// The part of the URL that names the selection: `#13`, `#scope=block+2&visit=2` or `#slot=scalar+"lr"+f32[]`.

/**
 * The names of a group and of those around it. A series or a run is left out, unless it is the group itself.
 * @param {Box} box
 */
function pathOf(box) {
  const around = box.ancestors().filter(({ kind }) => kind !== "series" && kind !== "run");
  return [...around.reverse(), box].map(({ name }) => name).join("/");
}

/**
 * The groups with one path, such as the forward and the backward pass of a scope.
 * @param {Box} root
 * @param {string} path
 */
function groupsAt(root, path) {
  return root.descendants().filter((box) => box.isGroup && pathOf(box) === path);
}

/** @param {View} view */
function addressOf({ root, selected, slot }) {
  if (slot) return `#${new URLSearchParams({ slot: slot.what })}`;
  if (!selected) return "";
  if (!selected.isGroup) return `#${selected.nodes[0].id}`;
  const scope = pathOf(selected);
  const visit = groupsAt(root, scope).indexOf(selected) + 1;
  return `#${new URLSearchParams(visit > 1 ? { scope, visit: String(visit) } : { scope })}`;
}

/**
 * Selects what an address names, or returns a sentence that says why it cannot.
 * @param {View} view
 * @param {string} address
 */
function goTo(view, address) {
  const { step, root } = view;
  const settings = new URLSearchParams(address.slice(1));
  const [scope, name] = [settings.get("scope"), settings.get("slot")];
  if (/^#\d+$/.test(address)) {
    if (!step.nodes[Number(address.slice(1))]) return step.unknown(address.slice(1));
    view.selectNode(Number(address.slice(1)));
  } else if (scope !== null) {
    const group = groupsAt(root, scope)[Number(settings.get("visit") ?? 1) - 1];
    if (!group) return `There is no box for the scope "${scope}".`;
    view.select(group);
  } else if (name !== null) {
    const slot = step.report.arena.find(({ what }) => what === name);
    if (!slot) return `The arena has no ${name}.`;
    view.selectSlot(slot);
  } else view.select(null);
  return undefined;
}
