// The last node of a cross-entropy and its gradient, on any part of the classes. The other two nodes are reductions.

DEVICE void cross_entropy(const Loss& a) {
    THREAD_LOOP(row, a.rows) {
        const i64 label = locate(a.labels, row);
        const float logit = label < 0 ? 0.0f : load(a.logits, row * a.labels.held + label);
        store(a.out, row, label < 0 ? 0.0f : (load(a.largest, row) - logit) + logf(load(a.sums, row)));
    }
}

// The softmax, less 1 at the label.
DEVICE void cross_entropy_backward(const Loss& a) {
    const i64 classes = a.labels.held;
    THREAD_LOOP(item, a.rows * a.quads.value) {
        i64 row = item;
        const i64 column = 4 * take(row, a.quads), at = row * classes + column;
        Quad x = {};
        if (load_integer(a.labels.data, row) >= 0) {
            const i64 label = locate(a.labels, row);
            const float dy = load(a.incoming, row), top = load(a.largest, row), scale = dy / load(a.sums, row);
            x = load4(a.logits, at, 1, classes - column);
            EACH(i) x[i] = scale * expf(x[i] - top) - (column + i == label ? dy : 0.0f);
        }
        store4(a.out, at, 1, classes - column, x);
    }
}
