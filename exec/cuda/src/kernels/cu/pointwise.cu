// Floating-point functions of up to three broadcast elements, and their gradients.

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// sigmoid(x) (1 - sigmoid(x)), in a form that does not cancel in either tail.
DEVICE float sigmoid_slope(float x) {
    const float small = expf(-fabsf(x));
    return small / ((1.0f + small) * (1.0f + small));
}

// 0.5 (1 + tanh(u)) is sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
DEVICE float gelu_gate(float x) { return 1.5957692f * (x + 0.044715f * x * x * x); }

// The slope of x * sigmoid(u), given u and its own slope.
DEVICE float gated(float x, float u, float slope) {
    const float gate = sigmoid(u);
    return gate + gate * (1.0f - gate) * x * slope;
}

// The remainder with the sign of the divisor.
DEVICE float modulo(float x, float y) {
    const float rest = fmodf(x, y);
    return rest == 0.0f ? copysignf(0.0f, y) : (rest < 0.0f) != (y < 0.0f) ? rest + y : rest;
}

// The slope of a function of one element takes the result's gradient, and then the operand.
DEVICE float usual(Term term, float x, float y, float z) {
    switch (term.function) {
    case Function::Neg: return -x;
    case Function::Abs: return fabsf(x);
    case Function::Relu: return larger(x, 0.0f);
    case Function::Silu: return x / (1.0f + expf(-x));
    case Function::GeluTanh: return x * sigmoid(gelu_gate(x));
    case Function::Sigmoid: return sigmoid(x);
    case Function::Tanh: return tanhf(x);
    case Function::Exp: return expf(x);
    case Function::Sqrt: return sqrtf(x);
    case Function::Offset: return x + term.scalar;
    case Function::Shrink: return x / term.scalar;
    case Function::Add: return x + y;
    case Function::Sub: return x - y;
    case Function::Max: return larger(x, y);
    case Function::Min: return smaller(x, y);
    case Function::AbsSlope: return y == 0.0f ? 0.0f : x * copysignf(1.0f, y);
    case Function::ReluSlope: return y <= 0.0f ? 0.0f : x;
    case Function::SiluSlope: return x * gated(y, y, 1.0f);
    case Function::GeluTanhSlope: return x * gated(y, gelu_gate(y), 1.5957692f * (1.0f + 3.0f * 0.044715f * y * y));
    case Function::SigmoidSlope: return x * sigmoid_slope(y);
    case Function::TanhSlope: return x * 4.0f * sigmoid_slope(2.0f * y);
    case Function::ExpSlope: return x * expf(y);
    case Function::SqrtSlope: return x / (2.0f * sqrtf(y));
    default: return term_of(term, x, y, z);
    }
}

DEVICE void map(const Map& a) {
    THREAD_LOOP(item, a.walk.items) {
        const Place<4> p = place<4>(a.walk, item);
        Quad x[3] = {}, y;
        UNROLL for (int n = 0; n < 3; n++) {
            if (n < a.term.inputs) x[n] = load4(a.inputs[n], p.at[n], a.walk.strides[0][n], p.left);
        }
        EACH(i) y[i] = usual(a.term, x[0][i], x[1][i], x[2][i]);
        store4(a.out, p.at[3], 1, p.left, y);
    }
}

template <Function FUNCTION> DEVICE void map_batches(const Map& a) {
    const Term term = {FUNCTION, a.term.scalar, a.term.inputs};
    BLOCK_LOOP(block, parts_of(a.walk.items, BATCH_QUADS)) {
        const i64 first = block * BATCH_QUADS + threadIdx.x;
        const Fetched left = fetch_batch(a.inputs[0], first, a.walk.items);
        const Fetched right = term.inputs > 1 ? fetch_batch(a.inputs[1], first, a.walk.items) : Fetched{};
        Batch x = widened(left, a.inputs[0].type);
        const Batch y = widened(right, a.inputs[1].type);
        EACH(k) EACH(i) x.quads[k][i] = usual(term, x.quads[k][i], y.quads[k][i], 0.0f);
        store_batch(a.out, first, a.walk.items, x);
    }
}

// The functions that transformers spend their time in, where nothing is broadcast.
DEVICE void map_dense(const Map& a) {
    switch (a.term.function) {
    case Function::Add: return map_batches<Function::Add>(a);
    case Function::Mul: return map_batches<Function::Mul>(a);
    case Function::Silu: return map_batches<Function::Silu>(a);
    case Function::SiluSlope: return map_batches<Function::SiluSlope>(a);
    case Function::GeluTanh: return map_batches<Function::GeluTanh>(a);
    case Function::GeluTanhSlope: return map_batches<Function::GeluTanhSlope>(a);
    case Function::Scale: return map_batches<Function::Scale>(a);
    default: __trap();
    }
}

DEVICE void map_twice(const Maps& both) {
    _Pragma("unroll 1") for (int index = 0; index < 2; index++) map_dense(both.each[index]);
}

// These have a kernel of their own, since some are long and would take registers from the usual ones.
DEVICE float rare(Function function, float x, float y) {
    switch (function) {
    case Function::Gelu: return 0.5f * x * erfcf(-x * 0.70710678f);
    case Function::Erf: return erff(x);
    case Function::Log: return logf(x);
    case Function::Softplus: return larger(x, 0.0f) + log1pf(expf(-fabsf(x)));
    case Function::Sin: return sinf(x);
    case Function::Cos: return cosf(x);
    case Function::Reciprocal: return 1.0f / x;
    case Function::Floor: return floorf(x);
    case Function::Round: return rintf(x);
    case Function::Sign: return x == 0.0f ? 0.0f : x != x ? x : copysignf(1.0f, x);
    case Function::Pow: return powf(x, y);
    case Function::Rem: return fmodf(x, y);
    default: return modulo(x, y);
    }
}

DEVICE void map_rare(const Map& a) {
    THREAD_LOOP(item, a.walk.items) {
        const Place<2> p = place<2>(a.walk, item);
        const float y = a.term.inputs > 1 ? load(a.inputs[1], p.at[1]) : 0.0f;
        store(a.out, item, rare(a.term.function, load(a.inputs[0], p.at[0]), y));
    }
}
