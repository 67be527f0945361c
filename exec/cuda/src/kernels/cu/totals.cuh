// What the first pass of attention's backward leaves of a query: its largest score, the share of each weight, and the mean
// of their gradients.
struct Totals {
    float top, share, mean;
};

DEVICE Totals* totals_at(const AttentionGradients& g, i64 pair, i64 row) {
    return (Totals*)g.totals + (pair - g.first_pair) * g.attention.rows + row;
}

// The slope of a score by its dot product, apart from the scale.
DEVICE float through_cap(const Attention& a, float score) {
    return a.cap > 0.0f ? 1.0f - (score / a.cap) * (score / a.cap) : 1.0f;
}
