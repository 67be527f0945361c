// Pointwise kernels that read or write integers or booleans. Every such type is computed as i64, and cut to its width.

DEVICE i64 negated(i64 x) { return (i64)(0 - (u64)x); }

DEVICE i64 power(i64 base, i64 exponent) {
    // Only 1 and -1 have a negative power that does not round to zero.
    if (exponent < 0 && base != 1 && base != -1) return 0;
    u64 result = 1, square = (u64)base;
    for (u64 bits = (u64)(exponent < 0 ? negated(exponent) : exponent); bits != 0; bits >>= 1, square *= square) {
        if (bits & 1) result *= square;
    }
    return (i64)result;
}

DEVICE i64 divided(Function function, i64 x, i64 y, Alarm alarm) {
    if (y == 0) {
        report(alarm, Cause::DivisionByZero, x, y);
        return 0;
    }
    // The least number's quotient by -1 does not fit.
    if (y == -1) return function == Function::Div ? negated(x) : 0;
    const i64 quotient = x / y, rest = x - quotient * y;
    if (function == Function::Div) return quotient;
    return function == Function::Mod && rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

DEVICE i64 of_integers(Function function, i64 x, i64 y, Alarm alarm) {
    switch (function) {
    case Function::Neg: return negated(x);
    case Function::Abs: return x < 0 ? negated(x) : x;
    case Function::Relu: return x < 0 ? 0 : x;
    case Function::Sign: return (x > 0) - (x < 0);
    case Function::Not: return x == 0;
    case Function::Add: return (i64)((u64)x + (u64)y);
    case Function::Sub: return (i64)((u64)x - (u64)y);
    case Function::Mul: return (i64)((u64)x * (u64)y);
    case Function::Max: return most(x, y);
    case Function::Min: return least(x, y);
    case Function::Pow: return power(x, y);
    case Function::Div:
    case Function::Rem:
    case Function::Mod: return divided(function, x, y, alarm);
    case Function::Equal: return x == y;
    case Function::Less: return x < y;
    case Function::LessOrEqual: return x <= y;
    default: return x;
    }
}

// Toward zero, and to the nearest number that the type has. NaN becomes 0.
DEVICE i64 truncated(float x, Type type) {
    if (type == Type::Bool) return x != 0.0f;
    if (x != x) return 0;
    const i64 high = type == Type::I64 ? 0x7fffffffffffffffll : type == Type::I32 ? 0x7fffffff : 255;
    const i64 low = type == Type::U8 ? 0 : -high - 1;
    return x >= (float)high ? high : x <= (float)low ? low : (i64)x;
}

DEVICE i64 of_floats(Function function, float x, float y, Type result) {
    switch (function) {
    case Function::IsNan: return x != x;
    case Function::Equal: return x == y;
    case Function::Less: return x < y;
    case Function::LessOrEqual: return x <= y;
    default: return truncated(x, result);
    }
}

DEVICE void map_exact(const Exact& a) {
    const Map& m = a.map;
    THREAD_LOOP(item, m.walk.items) {
        const Place<2> p = place<2>(m.walk, item);
        if (is_float(m.inputs[0])) {
            const float y = m.term.inputs > 1 ? load(m.inputs[1], p.at[1]) : 0.0f;
            store_integer(m.out, item, of_floats(m.term.function, load(m.inputs[0], p.at[0]), y, m.out.type));
            continue;
        }
        const i64 x = load_integer(m.inputs[0], p.at[0]), y = m.term.inputs > 1 ? load_integer(m.inputs[1], p.at[1]) : 0;
        if (is_float(m.out)) store(m.out, item, (float)x);
        else store_integer(m.out, item, of_integers(m.term.function, x, y, a.alarm));
    }
}
