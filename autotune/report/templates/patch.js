"use strict";
// Makes the page like a newer one, and keeps every node that it can. The reader's place hangs on those nodes.
class Patch {
  held = false; // Whether some text was left as it was, since the new page lacks the part of it that is selected.

  constructor() {
    const selection = getSelection();
    this.range = selection.isCollapsed ? null : selection.getRangeAt(0);
    if (!this.range) return;
    const { anchorNode, anchorOffset, focusNode, focusOffset } = selection;
    this.ends = [[anchorNode, anchorOffset], [focusNode, focusOffset]];
  }

  apply(ours, theirs) {
    const selected = this.range && document.createTreeWalker(ours, NodeFilter.SHOW_TEXT);
    this.selected = new Map(); // Each text that is selected, with the start and the end of that part.
    while (selected?.nextNode()) {
      const { range } = this, text = selected.currentNode;
      if (!range.intersectsNode(text)) continue;
      const part = [text === range.startContainer ? range.startOffset : 0, text === range.endContainer ? range.endOffset : text.length];
      if (text.data.slice(...part).trim()) this.selected.set(text, part);
    }
    this.children(ours, theirs);
    if (this.ends?.every(([node, offset]) => node.isConnected && offset <= (node.data ?? node.childNodes).length)) {
      getSelection().setBaseAndExtent(...this.ends.flat());
    }
  }

  node(ours, theirs) {
    if (ours.nodeType !== Node.ELEMENT_NODE) return ours.data === theirs.data || this.text(ours, theirs.data);
    if (ours.classList.contains("plot")) return (ours.ariaLabel = theirs.ariaLabel); // The rest of it is plotly's.
    for (const name of ours.getAttributeNames()) if (!theirs.hasAttribute(name) && name !== "open") ours.removeAttribute(name);
    for (const { name, value } of theirs.attributes) if (ours.getAttribute(name) !== value) ours.setAttribute(name, value);
    this.children(ours, theirs);
  }

  text(node, wanted) {
    if (this.selected.has(node)) {
      const [start, end] = this.selected.get(node), part = node.data.slice(start, end);
      const places = [wanted.indexOf(part, start), wanted.lastIndexOf(part, start)].filter((place) => place >= 0);
      if (!places.length) return (this.held = true);
      const [shift] = places.map((place) => place - start).sort((a, b) => Math.abs(a) - Math.abs(b));
      for (const each of this.ends) if (each[0] === node) each[1] += shift;
    }
    node.data = wanted;
  }

  children(ours, theirs) {
    const wanted = Array.from(theirs.childNodes), kept = new Map(), free = new Set(ours.childNodes);
    const name = (node) => [node.nodeName, node.id, node.dataset?.key, node.dataset?.figure].join();
    // A node's successor says the same, or else the same but for its numbers, or else is the next one of its name.
    for (const words of [(node) => node.textContent, (node) => node.textContent.replace(/[\d.,]+/g, ""), () => ""]) {
      const alike = new Map(), key = (node) => name(node) + (node.id || node.dataset?.key ? "" : words(node));
      for (const node of free) alike.get(key(node))?.push(node) ?? alike.set(key(node), [node]);
      for (const node of wanted) {
        const match = !kept.has(node) && alike.get(key(node))?.shift();
        if (match) kept.set(node, match), free.delete(match);
      }
    }
    for (const node of free) {
      if (Array.from(this.selected.keys()).some((text) => node.contains(text))) {
        this.held = true;
        continue;
      }
      for (const plot of node.querySelectorAll?.(".plot") ?? []) Plotly.purge(plot);
      node.remove();
    }
    // Moving an element would reset its scroll, so the texts between the elements give way to them.
    let next = ours.firstChild;
    for (const node of wanted) {
      const own = kept.get(node) ?? node;
      while (next && next !== own && (free.has(next) || (own.nodeType === Node.ELEMENT_NODE && next.nodeType !== own.nodeType))) next = next.nextSibling;
      if (own === next) next = next.nextSibling;
      else ours.insertBefore(own, next);
      if (own !== node) this.node(own, node);
    }
  }
}
