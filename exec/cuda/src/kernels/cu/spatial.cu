// The ops of convolutional networks. A plane is one channel of one image, with a depth, a height and a width.

#define EACH_AXIS(d) UNROLL for (int d = 2; d >= 0; d--)

struct Point {
    i64 at[3];
};

// Where a window's first tap is, which is negative in the padding. It takes the window's place out of `index`.
DEVICE Point origin_of(i64& index, const Axis* axes) {
    Point origin;
    EACH_AXIS(d) origin.at[d] = take(index, axes[d].output) * axes[d].stride - axes[d].pads[0];
    return origin;
}

DEVICE i64 plane_of(const Axis* axes) { return axes[0].input * axes[1].input * axes[2].input; }

// How many of a window's taps come before a place.
DEVICE i64 taps_before(const Axis& axis, i64 origin, i64 limit) {
    i64 taps = most<i64>(limit - origin, 0) + axis.dilation.value - 1;
    take(taps, axis.dilation);
    return least(taps, axis.kernel.value);
}

// Calls `visit` with each tap that falls in the input: its place in the plane, and in the window.
template <class F> DEVICE void for_taps(const Axis* axes, Point origin, F visit) {
    Point first, end;
    EACH_AXIS(d) {
        first.at[d] = taps_before(axes[d], origin.at[d], 0);
        end.at[d] = taps_before(axes[d], origin.at[d], axes[d].input);
    }
    for (i64 i = first.at[0]; i < end.at[0]; i++) {
        for (i64 j = first.at[1]; j < end.at[1]; j++) {
            const i64 depth = origin.at[0] + i * axes[0].dilation.value;
            const i64 row = (depth * axes[1].input + origin.at[1] + j * axes[1].dilation.value) * axes[2].input;
            const i64 tap = (i * axes[1].kernel.value + j) * axes[2].kernel.value;
            for (i64 k = first.at[2]; k < end.at[2]; k++) visit(row + origin.at[2] + k * axes[2].dilation.value, tap + k);
        }
    }
}

// A product of a group's weights with its windows, which are read where they lie. The tile's rows are output channels,
// and its columns are the windows of all images.
DEVICE void conv(const Conv& a) {
    __shared__ Panels panels;
    const i64 outputs = a.outputs.value, groups = a.groups.value, terms = a.inputs * a.taps, plane = plane_of(a.axes);
    const i64 columns = a.images * a.windows.value, down = parts_of(outputs, TILE), across = parts_of(columns, TILE);
    BLOCK_LOOP(block, groups * down * across) {
        const i64 top = block % down * TILE, group = block / down / across;
        const i64 column = block / down % across * TILE + own_column(), fetched = top + fetched_line(true);
        // A thread fetches the same four windows that it has the sums of.
        Point origins[4];
        i64 starts[4];
        EACH(j) {
            i64 image = column + j;
            origins[j] = origin_of(image, a.axes);
            starts[j] = (image * groups + group) * a.inputs * plane;
        }
        Sums sums = {};
        for (i64 first = 0; first < terms; first += DEPTH) {
            const i64 term = first + fetched_term(true), count = fetched < outputs ? terms - term : 0;
            deposit(panels.left, true, load4(a.weight, (group * outputs + fetched) * terms + term, 1, count));
            i64 channel = first + fetched_term(false);
            Point tap;
            EACH_AXIS(d) tap.at[d] = take(channel, a.axes[d].kernel) * a.axes[d].dilation.value;
            Quad pixels = {};
            EACH(j) {
                bool inside = channel < a.inputs && column + j < columns;
                i64 at = channel;
                UNROLL for (int d = 0; d < 3; d++) {
                    const i64 index = origins[j].at[d] + tap.at[d];
                    inside &= (u64)index < (u64)a.axes[d].input;
                    at = at * a.axes[d].input + index;
                }
                if (inside) pixels[j] = load(a.x, starts[j] + at);
            }
            deposit(panels.right, false, pixels);
            multiply(sums, panels.left, panels.right);
        }
        EACH(j) {
            i64 image = column + j;
            const i64 window = take(image, a.windows);
            EACH(i) {
                if (column + j >= columns || top + own_row() + i >= outputs) continue;
                const i64 channel = group * outputs + top + own_row() + i;
                const float bias = a.bias.bytes ? load(a.bias, channel) : 0.0f;
                store(a.out, (image * groups * outputs + channel) * a.windows.value + window, sums[i][j] + bias);
            }
        }
    }
}

// A thread to an element, for groups with too few output channels to fill a tile.
DEVICE void conv_direct(const Conv& a) {
    THREAD_LOOP(item, a.images * a.groups.value * a.outputs.value * a.windows.value) {
        i64 rest = item;
        const Point origin = origin_of(rest, a.axes);
        const i64 within = take(rest, a.outputs), first_plane = rest * a.inputs;
        const i64 channel = take(rest, a.groups) * a.outputs.value + within;
        float sum = 0.0f;
        for (i64 input = 0; input < a.inputs; input++) {
            const i64 x = (first_plane + input) * plane_of(a.axes), weight = (channel * a.inputs + input) * a.taps;
            for_taps(a.axes, origin, [&](i64 at, i64 tap) { sum += load(a.x, x + at) * load(a.weight, weight + tap); });
        }
        store(a.out, item, sum + (a.bias.bytes ? load(a.bias, channel) : 0.0f));
    }
}

DEVICE void pool(const Pool& a) {
    THREAD_LOOP(item, a.items) {
        i64 plane = item, count = 1;
        const Point origin = origin_of(plane, a.axes);
        // A window may be a whole plane, so its sum is kept with what rounding has taken from it.
        float total = identity(a.how), lost = 0.0f;
        for_taps(a.axes, origin, [&](i64 at, i64) {
            const float x = load(a.x, plane * plane_of(a.axes) + at), next = fold(a.how, total, x);
            lost += fabsf(total) >= fabsf(x) ? (total - next) + x : (x - next) + total;
            total = next;
        });
        EACH_AXIS(d) {
            const Axis& axis = a.axes[d];
            const i64 start = a.padded ? -axis.pads[0] : 0, end = axis.input + (a.padded ? axis.pads[1] : 0);
            count *= taps_before(axis, origin.at[d], end) - taps_before(axis, origin.at[d], start);
        }
        if (a.how == Fold::Sum) total = (fabsf(total) < infinity() ? total + lost : total) / (float)most<i64>(count, 1);
        store(a.out, item, total);
    }
}

// The walk's first tensor is the operand, and its second any of the vectors.
DEVICE void batch_norm(const BatchNorm& a) {
    THREAD_LOOP(item, a.walk.items) {
        const Place<2> p = place<2>(a.walk, item);
        Quad x = load4(a.x, p.at[0], 1, p.left), vectors[4];
        EACH(n) vectors[n] = load4(a.vectors[n], p.at[1], a.walk.strides[0][1], p.left);
        EACH(i) x[i] = (x[i] - vectors[2][i]) * (vectors[0][i] / sqrtf(vectors[3][i] + a.epsilon)) + vectors[1][i];
        store4(a.out, p.at[0], 1, p.left, x);
    }
}
