"""`backward` as a walk of the graph, since torch's engine wants a real accelerator."""

import collections

import torch


@torch.no_grad()
def backward(loss):
    order, seen = [], set()

    def visit(node):
        if node is not None and node not in seen:
            seen.add(node)
            for following, _ in node.next_functions:
                visit(following)
            order.append(node)

    visit(loss.grad_fn)
    grads = collections.defaultdict(dict, {loss.grad_fn: {0: torch.ones_like(loss)}})
    for node in reversed(order):
        given = [grads[node].get(place) for place in range(len(node._input_metadata))]
        if hasattr(node, "variable"):
            leaf, grad = node.variable, given[0]
            leaf.grad = grad.contiguous() if leaf.grad is None else leaf.grad + grad
            continue
        results = node(*given)
        results = results if type(results) is tuple else (results,)
        for (following, place), grad in zip(node.next_functions, results, strict=False):
            if following is not None and grad is not None:
                grad = grad.sum_to_size(following._input_metadata[place].shape)  # undoes broadcasting
                grads[following][place] = grads[following][place] + grad if place in grads[following] else grad
