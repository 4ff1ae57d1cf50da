"""Finds the highest-scoring tree, and holds the small kernels on trees that the solvers share.

Every matrix is [head, dependent], with the root at 0. In a kernel, `heads[word]` is the head of a word that
counts from 1, and `heads[0]` is unused.
"""

import numpy as np

from dsir.simd.jit import Floats, Integers, helper, kernel

TreeWorkspace = tuple[Floats, Integers]
# The rows of a workspace's integers, and the states of a node.
_SOURCE, _CYCLE_OF, _STATE, _NODE_OF, _PATH = range(5)
_NEW, _ON_PATH, _DONE = range(3)


def best_heads(scores: Floats, single_root: bool) -> Integers:
    """Return the heads of words 1 to n in the best tree under `scores`."""
    heads = np.empty(len(scores), np.int64)
    decode(np.ascontiguousarray(scores), single_root, new_workspace(len(scores)), heads)
    return heads[1:]


def new_workspace(nodes: int) -> TreeWorkspace:
    """Allocate the memory that `decode` needs for so many nodes. Contracting cycles at most doubles them."""
    return np.empty((2 * nodes, nodes + 1)), np.empty((5, 2 * nodes), np.int64)


def arc_matrix(heads: Integers) -> Floats:
    """Return a matrix with 1 for each arc of the tree in which words 1 to n have these heads."""
    arcs = np.zeros((len(heads) + 1, len(heads) + 1))
    arcs[heads, np.arange(1, len(arcs))] = 1
    return arcs


@kernel
def decode(scores: Floats, single_root: bool, workspace: TreeWorkspace, heads: Integers) -> float:
    """Write the best tree to `heads`, and return its score: -inf if every tree has a forbidden arc."""
    # The best unconstrained tree often has one root, and takes far fewer contractions to find.
    for attempt in range(2):
        roots = _edmonds(scores, attempt == 1, workspace, heads)
        if roots == 1 or not single_root:
            return tree_score(scores, heads)
    return -np.inf


@kernel
def _edmonds(scores: Floats, avoid_root: bool, workspace: TreeWorkspace, heads: Integers) -> int:
    """Run Chu-Liu/Edmonds in quadratic time, by Tarjan's growing path, and return the number of roots.

    A node is a word or a contracted cycle. Its row of `entering` holds the best arc from each word, and in
    the last column the score of the arc that the node chose. `avoid_root` acts as an infinite penalty on
    root arcs, without the rounding error of a large one.
    """
    entering, tables = workspace
    source = tables[_SOURCE]
    cycle_of = tables[_CYCLE_OF]
    state = tables[_STATE]
    node_of = tables[_NODE_OF]
    path = tables[_PATH]
    size = nodes = len(scores)
    for word in range(size):
        for head in range(size):
            entering[word, head] = scores[head, word]
        entering[word, word] = -np.inf
        cycle_of[word] = 0
        state[word] = _NEW
        node_of[word] = word
    state[0] = _DONE
    for word in range(1, size):
        node = node_of[word]
        depth = 0
        while state[node] == _NEW:
            row = entering[node]
            best_head = 0
            best_score = -np.inf if avoid_root else row[0]
            for head in range(1, size):
                if row[head] > best_score:
                    best_head = head
                    best_score = row[head]
            source[node] = best_head
            row[size] = best_score
            state[node] = _ON_PATH
            path[depth] = node
            depth += 1
            node = node_of[best_head]
            if state[node] == _ON_PATH:
                depth = _contract(entering, tables, size, depth, node, nodes)
                node = nodes
                nodes += 1
        for k in range(depth):
            state[path[k]] = _DONE
    # Expand the cycles. The arc into a cycle replaces the choice of the one member that the arc enters.
    for node in range(nodes - 1, 0, -1):
        cycle = cycle_of[node]
        if cycle and state[cycle] != _NEW:
            head = source[cycle]
            if entering[node, head] - entering[node, size] == entering[cycle, head]:
                source[node] = head
                state[cycle] = _NEW
    roots = 0
    for word in range(1, size):
        heads[word] = source[word]
        roots += source[word] == 0
    return roots


@helper
def _contract(entering: Floats, tables: Integers, size: int, depth: int, first: int, cycle: int) -> int:
    """Merge the path's nodes from `first` on into the node `cycle`, and return the path's new length."""
    cycle_of = tables[_CYCLE_OF]
    node_of = tables[_NODE_OF]
    merged = entering[cycle]
    for head in range(size):
        merged[head] = -np.inf
    member = 0
    while member != first:
        depth -= 1
        member = tables[_PATH, depth]
        cycle_of[member] = cycle
        row = entering[member]
        replaced_score = row[size]
        for head in range(size):
            gain = row[head] - replaced_score
            merged[head] = gain if gain > merged[head] else merged[head]
    for word in range(1, size):
        if cycle_of[node_of[word]] == cycle:
            node_of[word] = cycle
            merged[word] = -np.inf
    cycle_of[cycle] = 0
    tables[_STATE, cycle] = _NEW
    return depth


@helper
def tree_score(scores: Floats, heads: Integers) -> float:
    """Return the sum of the scores of a tree's arcs."""
    score = 0.0
    for word in range(1, len(scores)):
        score += scores[heads[word], word]
    return score


@helper
def hamming(first: Integers, second: Integers) -> int:
    """Return the number of words whose heads differ between two trees."""
    count = 0
    for word in range(1, len(first)):
        count += first[word] != second[word]
    return count


@helper
def inner(first: Floats, second: Floats) -> float:
    """Return the inner product of two arc matrices."""
    product = 0.0
    for head in range(len(first)):
        for word in range(1, len(first)):
            product += first[head, word] * second[head, word]
    return product


@helper
def move_towards(marginals: Floats, heads: Integers, step: float) -> None:
    """Move `marginals` the fraction `step` of the way to a tree."""
    for head in range(len(marginals)):
        for word in range(len(marginals)):
            marginals[head, word] *= 1 - step
    for word in range(1, len(marginals)):
        marginals[heads[word], word] += step


@kernel
def prim(scores: Floats, parents: Integers, best_edge: Floats) -> None:
    """Write to `parents` each node's neighbour on the path to node 0, in the best undirected tree."""
    size = len(scores)
    for other in range(size):
        parents[other] = 0
        best_edge[other] = -np.inf
    node = 0
    for _ in range(size - 1):
        best_edge[node] = np.inf  # infinity means that a node is in the tree
        next_node = -1
        for other in range(size):
            if best_edge[other] < np.inf:
                if scores[node, other] > best_edge[other]:
                    parents[other] = node
                    best_edge[other] = scores[node, other]
                if next_node < 0 or best_edge[other] > best_edge[next_node]:
                    next_node = other
        node = next_node
