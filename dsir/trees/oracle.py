"""The highest-scoring tree. Every matrix is [head, dependent], with the root at 0."""

import numpy as np

from dsir.simd.jit import Floats, Integers, helper, kernel

Room = tuple[Floats, Integers]
_NEW, _ON_PATH, _DONE = 0, 1, 2


def room_for(nodes: int) -> Room:
    """The memory that `best` works in. Contraction at most doubles the nodes."""
    return np.empty((2 * nodes, nodes + 1)), np.empty((5, 2 * nodes), np.int64)


def best_heads(scores: Floats, single_root: bool) -> Integers:
    """The head of each word, from the first."""
    heads = np.empty(len(scores), np.int64)
    best(np.ascontiguousarray(scores), single_root, room_for(len(scores)), heads)
    return heads[1:]


def arcs_of(heads: Integers) -> Floats:
    arcs = np.zeros((len(heads) + 1, len(heads) + 1))
    arcs[heads, np.arange(1, len(arcs))] = 1
    return arcs


@kernel
def _edmonds(scores: Floats, shun_root: bool, room: Room, heads: Integers) -> int:
    """Chu-Liu/Edmonds in quadratic time, by Tarjan's growing path. Returns the number of roots.

    A node is a word or a contracted cycle. Its row of `entering` has the best arc from each word, and in the
    last place the score of the arc that it chose. To shun the root is the limit of a large penalty on its
    arcs, without the penalty's rounding.
    """
    entering, books = room
    source, cycle_of, state, node_of, path = books[0], books[1], books[2], books[3], books[4]
    size = nodes = len(scores)
    for word in range(size):
        for head in range(size):
            entering[word, head] = scores[head, word]
        entering[word, word] = -np.inf
        cycle_of[word], state[word], node_of[word] = 0, _NEW, word
    state[0] = _DONE
    for word in range(1, size):
        node, depth = node_of[word], 0
        while state[node] == _NEW:
            row, chosen = entering[node], 0
            top = -np.inf if shun_root else row[0]
            for head in range(1, size):
                if row[head] > top:
                    chosen, top = head, row[head]
            source[node], row[size], state[node], path[depth] = chosen, top, _ON_PATH, node
            node, depth = node_of[chosen], depth + 1
            if state[node] == _ON_PATH:
                depth = _contract(entering, books, size, depth, node, nodes)
                node, nodes = nodes, nodes + 1
        for k in range(depth):
            state[path[k]] = _DONE
    # The arc into a cycle replaces the choice of the one member that it entered by.
    for node in range(nodes - 1, 0, -1):
        cycle = cycle_of[node]
        if cycle and state[cycle] != _NEW:
            head = source[cycle]
            if entering[node, head] - entering[node, size] == entering[cycle, head]:
                source[node], state[cycle] = head, _NEW
    roots = 0
    for word in range(1, size):
        heads[word] = source[word]
        roots += source[word] == 0
    return roots


@helper
def _contract(entering: Floats, books: Integers, size: int, depth: int, first: int, cycle: int) -> int:
    """Make the path from `first` on into the node `cycle`. Returns the length of what is left."""
    cycle_of, state, node_of, path = books[1], books[2], books[3], books[4]
    merged, member = entering[cycle], 0
    for head in range(size):
        merged[head] = -np.inf
    while member != first:
        depth -= 1
        member = path[depth]
        row, cycle_of[member] = entering[member], cycle
        given_up = row[size]
        for head in range(size):
            gain = row[head] - given_up
            merged[head] = gain if gain > merged[head] else merged[head]
    for word in range(1, size):
        if cycle_of[node_of[word]] == cycle:
            node_of[word], merged[word] = cycle, -np.inf
    cycle_of[cycle], state[cycle] = 0, _NEW
    return depth


@kernel
def best(scores: Floats, single_root: bool, room: Room, heads: Integers) -> float:
    """Fill `heads` from place 1, and return the tree's score. It is -inf if every tree has such an arc."""
    # The best of all trees often has one root, and takes far fewer contractions to find.
    for attempt in range(2):
        roots = _edmonds(scores, attempt == 1, room, heads)
        if roots == 1 or not single_root:
            return total(scores, heads)
    return -np.inf


@helper
def total(scores: Floats, heads: Integers) -> float:
    score = 0.0
    for word in range(1, len(scores)):
        score += scores[heads[word], word]
    return score


@helper
def differing(first: Integers, second: Integers) -> int:
    count = 0
    for word in range(1, len(first)):
        count += first[word] != second[word]
    return count


@helper
def inner(first: Floats, second: Floats) -> float:
    product = 0.0
    for head in range(len(first)):
        for word in range(1, len(first)):
            product += first[head, word] * second[head, word]
    return product


@helper
def move(marginals: Floats, heads: Integers, step: float) -> None:
    """Go a part of the way to a tree."""
    for head in range(len(marginals)):
        for word in range(len(marginals)):
            marginals[head, word] *= 1 - step
    for word in range(1, len(marginals)):
        marginals[heads[word], word] += step


@kernel
def prim(scores: Floats, nearest: Integers, top: Floats) -> None:
    """Each node's neighbour on the way to node 0, in the best undirected tree."""
    size, node = len(scores), 0
    for other in range(size):
        nearest[other], top[other] = 0, -np.inf
    for _ in range(size - 1):
        top[node], following = np.inf, -1  # infinity marks the nodes of the tree
        for other in range(size):
            if top[other] < np.inf:
                if scores[node, other] > top[other]:
                    nearest[other], top[other] = node, scores[node, other]
                if following < 0 or top[other] > top[following]:
                    following = other
        node = following
