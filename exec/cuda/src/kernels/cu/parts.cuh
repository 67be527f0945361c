// Attention for few queries cuts their keys into parts, so that there are blocks to fill a GPU. Each part leaves what it has
// gathered in the workspace, and `merge_parts` adds those up.

// A part's largest score for a query, and the sum of its weights relative to that.
struct Part {
    float top, sum;
};

// Both go by a query's place among the heads of all tokens, and then by the part.
DEVICE float* gathered_parts(const Attention& a) { return (float*)a.partials; }
DEVICE Part* part_totals(const Attention& a) { return (Part*)(gathered_parts(a) + a.pairs * a.rows * a.parts * a.value_width); }
