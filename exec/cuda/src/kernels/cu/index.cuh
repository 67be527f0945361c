// Indices into a dim of which a rank may hold only a part.

// Where the index at `at` lies in the rank's part. It is negative if another rank holds it, or none does.
DEVICE i64 locate(const Indices& indices, i64 at) {
    const i64 index = load_integer(indices.data, at);
    if (index < 0 && indices.cause == Cause::Label) return -1;
    if (index >= indices.whole || index < (indices.cause == Cause::Gathered ? -indices.whole : 0)) {
        report(indices.alarm, indices.cause, index, indices.whole);
        return -1;
    }
    const i64 local = (index < 0 ? index + indices.whole : index) - indices.start;
    return local < indices.held ? local : -1;
}
