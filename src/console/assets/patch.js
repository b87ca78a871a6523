// Updates a page in place. That lets the bars animate, and keeps the focus where it is.

/**
 * Changes `old` in place to match `fresh`. Forms are left alone, since somebody may be typing in one.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
export function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) {
    old.replaceWith(fresh);
  } else if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (old.nodeName !== "FORM") {
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    // Copy both lists, since `childNodes` is live and the loop moves nodes from one to the other.
    const oldChildren = [...old.childNodes];
    const freshChildren = [...fresh.childNodes];
    for (const [index, child] of freshChildren.entries()) {
      if (index < oldChildren.length) patch(oldChildren[index], child);
      else old.append(child);
    }
    for (const child of oldChildren.slice(freshChildren.length)) child.remove();
  }
}
