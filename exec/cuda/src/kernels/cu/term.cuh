// The functions that a reduction may apply to its terms.

// Of two equal sides of a maximum or a minimum, each gets half of the gradient.
DEVICE float share(float gradient, bool loses, bool ties) { return loses ? 0.0f : ties ? 0.5f * gradient : gradient; }

// A slope takes the result's gradient, the other side and then the operand itself.
DEVICE float term_of(Term term, float x, float y, float z) {
    switch (term.function) {
    case Function::Mul: return x * y;
    case Function::Div: return x / y;
    case Function::Square: return x * x;
    case Function::ExpOfDifference: return expf(x - y);
    case Function::DivisorSlope: return -x * (y / z / z);
    case Function::MaxSlope: return share(x, z < y, z == y);
    case Function::MinSlope: return share(x, z > y, z == y);
    default: return x * term.scalar;
    }
}
