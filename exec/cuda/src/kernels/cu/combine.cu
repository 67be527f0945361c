// The terms of a reduction between ranks, in their order.

DEVICE void combine(const Combine& a) {
    THREAD_LOOP(item, parts_of(a.elements, 4)) {
        const i64 at = 4 * item, count = a.elements - at;
        Quad all = {};
        for (int index = 0; index < a.count; index++) {
            const Quad term = load4({a.terms[index], a.out.type}, at, 1, count);
            EACH(i) all[i] = index == 0 ? term[i] : fold(a.how, all[i], term[i]);
        }
        store4(a.out, at, 1, count, all);
    }
}
