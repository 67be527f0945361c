// The two ends of a backward pass: the loss's own gradient, and the optimizers.

DEVICE void seed(const Seed& a) {
    if (threadIdx.x == 0) store(a.out, 0, a.value);
}

// The gradients mean nothing after bad input, where a CPU would have stopped. A norm of NaN tells every rank so.
DEVICE void spoil(const Spoil& a) {
    if (threadIdx.x == 0 && ((const Fault*)a.record)->instruction != 0) store(a.squares, 0, __uint_as_float(0x7fc00000u));
}

DEVICE void update(const Update& a) {
    const Numbers& rule = a.rule;
    const float norm = sqrtf(load(a.squares, 0)) / rule.loss_scale;
    const float factor = fminf(rule.clip / (norm + 1e-6f), 1.0f) / rule.loss_scale;
    const bool changes = norm < infinity();
    THREAD_LOOP(item, parts_of(a.elements, 4)) {
        const i64 at = 4 * item, count = a.elements - at;
        const Quad gradient = load4(a.gradient, at, 1, count);
        Quad weight = load4(a.weight, at, 1, count);
        if (changes && a.adam) {
            Quad mean = load4(a.moments[0], at, 1, count), square = load4(a.moments[1], at, 1, count);
            const float stays = 1.0f - rule.learning_rate * rule.weight_decay;
            const float stride = rule.learning_rate * rule.corrections[0];
            EACH(i) {
                const float slope = gradient[i] * factor;
                mean[i] += (1.0f - rule.betas[0]) * (slope - mean[i]);
                square[i] = rule.betas[1] * square[i] + (1.0f - rule.betas[1]) * slope * slope;
                weight[i] = weight[i] * stays - stride * mean[i] / (sqrtf(square[i]) * rule.corrections[1] + rule.epsilon);
            }
            store4(a.moments[0], at, 1, count, mean);
            store4(a.moments[1], at, 1, count, square);
        } else if (changes) {
            EACH(i) weight[i] -= rule.learning_rate * (gradient[i] * factor + rule.weight_decay * weight[i]);
        }
        if (changes) store4(a.weight, at, 1, count, weight);
        if (a.copy.bytes) store4(a.copy, at, 1, count, weight);
    }
}
