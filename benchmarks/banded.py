"""G2BMM and GBMM as blocked NumPy GEMMs: the baseline that needs no compiler."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

import workbench as wb


def build_band_graphs(batch, rows, depth, width, dilation):
    g2bmm, gbmm = wb.GraphBuilder(), wb.GraphBuilder()
    q, k = (g2bmm.input(name, (batch, rows, depth)) for name in "ab")
    p, v = gbmm.input("a", (batch, rows, 2 * width + 1)), gbmm.input("b", (batch, rows, depth))
    return {
        "G2BMM": g2bmm.build(y=g2bmm.g2bmm(q, k, width=width, dilation=dilation)),
        "GBMM": gbmm.build(y=gbmm.gbmm(p, v, dilation=dilation)),
    }


def run_blocked(op, a, b, y, width, dilation, block):
    """Compute `op` on `a` and `b` into `y`.

    Rows with the same residue modulo `dilation` form an undilated band. Each `block` of them is one dense GEMM,
    whose operand or result is accessed through a skewed view."""
    band = 2 * width + 1
    dense = np.zeros((block, block + band - 1), "float32")
    skewed = as_strided(dense, (block, band), (dense.strides[0] + 4, 4))
    for batch, residue in np.ndindex(len(a), dilation):
        rows, results = a[batch, residue::dilation], y[batch, residue::dilation]
        padded = np.pad(b[batch, residue::dilation], [(width, width + block), (0, 0)])
        for start in range(0, len(rows), block):
            block_rows, window = slice(start, start + block), padded[start : start + block + band - 1]
            row_count = len(rows[block_rows])
            if op == "G2BMM":
                np.matmul(rows[block_rows], window.T, out=dense[:row_count])
                results[block_rows] = skewed[:row_count]
            else:
                skewed[:row_count] = rows[block_rows]
                np.matmul(dense[:row_count], window, out=results[block_rows])
