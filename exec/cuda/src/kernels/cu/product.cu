// The matrix products that cuBLAS does not take: of mixed types, summed over a batch, or of any size.

// Deposits the terms from `first` on of the lines from `line` on. What lies outside the matrix counts as zero.
DEVICE void stage(Layer* panel, const Side& side, i64 base, i64 line, i64 first, i64 terms) {
    line += fetched_line(side.deep);
    first += fetched_term(side.deep);
    const i64 at = base + (side.deep ? line * terms + first : first * side.lines + line);
    const i64 count = line >= side.lines || first >= terms ? 0 : side.deep ? terms - first : side.lines - line;
    deposit(panel, side.deep, load4(side.data, at, 1, count));
}

DEVICE void product(const Product& a) {
    __shared__ Panels panels;
    const i64 rows = a.left.lines, columns = a.right.lines, down = parts_of(rows, TILE), across = parts_of(columns, TILE);
    BLOCK_LOOP(block, a.batch.items * down * across) {
        const i64 top = block % down * TILE, left = block / down % across * TILE, matrix = block / down / across;
        const Place<2> base = place<2>(a.batch, matrix);
        Sums sums = {};
        for (i64 item = 0; item < a.summed.items; item++) {
            const Place<2> p = place<2>(a.summed, item);
            for (i64 first = 0; first < a.terms; first += DEPTH) {
                stage(panels.left, a.left, base.at[0] + p.at[0], top, first, a.terms);
                stage(panels.right, a.right, base.at[1] + p.at[1], left, first, a.terms);
                multiply(sums, panels.left, panels.right);
            }
        }
        EACH(i) {
            const i64 row = top + own_row() + i, column = left + own_column(), count = row < rows ? columns - column : 0;
            const i64 at = (matrix * rows + row) * columns + column;
            const Quad before = load4(a.out, at, 1, a.adds ? count : 0);
            EACH(j) sums[i][j] = a.alpha * sums[i][j] + before[j];
            store4(a.out, at, 1, count, sums[i]);
        }
    }
}
