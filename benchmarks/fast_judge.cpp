// The transformer of judge.py, written out by hand for processors with AVX-512 VNNI.
// fast_judge.py compiles it with the model's sizes, and tests/test_judge.py holds it to PyTorch.
//
// Matrices are float32, row by row. A product rounds both sides to 16-bit integers, and packs them in pairs
// along the dimension that it sums over. One window is processed at a time, so that it stays in the cache.
#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

using Vector = __m512;
using Pair = uint32_t;  // two 16-bit integers
#define UNROLLED _Pragma("GCC unroll 8")

constexpr int T = CONTEXT, D = WIDTH, V = VOCABULARY;
constexpr int HEAD = 32, HEADS = D / HEAD, QKV = 3 * D, HIDDEN = 4 * D;
constexpr int LOGIT_ROWS = 64, LOGIT_COLUMNS = 256;  // the logits are made in blocks of this size
constexpr int LOGIT_STRIDE = V + 16;                 // so that a column is spread over the cache
constexpr float ATTENTION_SCALE = 0.17677670f;       // 1 / sqrt(HEAD)

static Vector load(const float *from) { return _mm512_loadu_ps(from); }
static void store(float *to, Vector values) { _mm512_storeu_ps(to, values); }
static Vector all(float value) { return _mm512_set1_ps(value); }

// Products of matrices

constexpr auto DITHER = [] {
    std::array<float, 64 + 16> offsets{};
    for (int i = 0; i < 64 + 16; i++) offsets[i] = (i * 39 % 64 - 31.5f) / 64;
    return offsets;
}();

template <int PAIRS>
struct Packed {
    alignas(64) Pair pairs[PAIRS];
    float unit;  // the value of the integer 1

    // Pair each row's neighbouring columns.
    void pair_columns(const float *from, int stride, int rows, int columns) {
        Vector scale = choose_unit(from, stride, rows, columns);
        __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
        for (int r = 0; r < rows; r++)
            for (int c = 0; c < columns; c += 32) {
                const float *at = from + r * stride + c;
                __m512i both = _mm512_packs_epi32(rounded(at, scale, r), rounded(at + 16, scale, r));
                _mm512_store_si512(pairs + (r * columns + c) / 2, _mm512_permutexvar_epi64(order, both));
            }
    }

    // Pair each column's neighbouring rows.
    void pair_rows(const float *from, int stride, int rows, int columns) {
        Vector scale = choose_unit(from, stride, rows, columns);
        for (int r = 0; r < rows; r += 2)
            for (int c = 0; c < columns; c += 16) {
                const float *at = from + r * stride + c;
                __m512i second = _mm512_slli_epi32(rounded(at + stride, scale, r + 1), 16);
                __m512i both = _mm512_mask_blend_epi16(0xaaaaaaaa, rounded(at, scale, r), second);
                _mm512_store_si512(pairs + r / 2 * columns + c, both);
            }
    }

    // Do as pair_rows would for the transpose.
    void pair_transposed(const float *from, int stride, int rows, int columns) {
        static Packed plain;
        plain.pair_columns(from, stride, rows, columns);
        unit = plain.unit;
        for (int c = 0; c < columns / 2; c++)
            for (int r = 0; r < rows; r++) pairs[c * rows + r] = plain.pairs[r * columns / 2 + c];
    }

  private:
    // With the whole matrix's norm under 2^15, no sum of products can overflow. Returns 1 / unit.
    Vector choose_unit(const float *from, int stride, int rows, int columns) {
        Vector squares[4] = {};
        for (int r = 0; r < rows; r += 4)
            for (int c = 0; c < columns; c += 16)
                UNROLLED for (int i = 0; i < 4; i++) {
                    Vector values = load(from + (r + i) * stride + c);
                    squares[i] += values * values;
                }
        unit = sqrtf(_mm512_reduce_add_ps(squares[0] + squares[1] + squares[2] + squares[3]) + 1e-20f) / 32000;
        return all(1 / unit);
    }

    // Neighbours round at different points, so that small probabilities are right on average and not all zero.
    static __m512i rounded(const float *from, Vector scale, int row) {
        return _mm512_cvtps_epi32(load(from) * scale + load(DITHER.data() + row % 64));
    }
};

static Packed<T * std::max(HIDDEN, T) / 2> packed, scratch;  // the left and the right side of a product
enum Left { PLAIN, TRANSPOSED };
enum Result { SET, ADD };

// Multiply in tiles of ROWS × 16 VECTORS, which stay in registers.
template <int ROWS, int VECTORS, Left FORM>
static void multiply_tiles(int m, int n, int k, const Pair *left, const Pair *right, float unit, float *out,
                           int stride, Result result) {
    int row_step = FORM == PLAIN ? k / 2 : 1;
    int pair_step = FORM == PLAIN ? 1 : m;
    for (int column = 0; column < n; column += 16 * VECTORS)
        for (int row = 0; row < m; row += ROWS) {
            __m512i sums[ROWS][VECTORS];
            UNROLLED for (int i = 0; i < ROWS; i++)
                UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] = _mm512_setzero_si512();
            for (int p = 0; p < k / 2; p++) {
                __m512i b[VECTORS];
                UNROLLED for (int j = 0; j < VECTORS; j++) b[j] = _mm512_load_si512(right + p * n + column + 16 * j);
                UNROLLED for (int i = 0; i < ROWS; i++) {
                    __m512i a = _mm512_set1_epi32(left[(row + i) * row_step + p * pair_step]);
                    // With the intrinsic, GCC copies every sum between registers.
                    UNROLLED for (int j = 0; j < VECTORS; j++)
                        asm("vpdpwssd %2, %1, %0" : "+v"(sums[i][j]) : "v"(a), "v"(b[j]));
                }
            }
            UNROLLED for (int i = 0; i < ROWS; i++)
                UNROLLED for (int j = 0; j < VECTORS; j++) {
                    float *at = out + (row + i) * stride + column + 16 * j;
                    store(at, _mm512_cvtepi32_ps(sums[i][j]) * all(unit) + (result == ADD ? load(at) : all(0)));
                }
        }
}

// Multiply an m × k matrix by a packed k × n one.
template <Left FORM, int PAIRS>
static void multiply(int m, int n, int k, const float *left, int left_stride, const Packed<PAIRS> &right,
                     float *out, int stride, Result result) {
    (FORM == PLAIN) ? packed.pair_columns(left, left_stride, m, k) : packed.pair_rows(left, left_stride, k, m);
    auto tiles = n % 96 == 0   ? multiply_tiles<4, 6, FORM>
                 : n % 64 == 0 ? multiply_tiles<4, 4, FORM>
                               : multiply_tiles<8, 2, FORM>;
    tiles(m, n, k, packed.pairs, right.pairs, packed.unit * right.unit, out, stride, result);
}

// Layers

// Accurate to 1 in 10,000, which is finer than the products.
static Vector exponential(Vector x) {
    x = _mm512_max_ps(x, all(-60)) * all(1.44269504f);
    Vector whole = _mm512_roundscale_ps(x, 0);
    Vector f = x - whole;
    Vector power = all(1) + f * (all(.693121f) + f * (all(.2402235f) + f * (all(.05592198f) + f * all(.00966637f))));
    return _mm512_scalef_ps(power, whole);
}

static void softmax(float *x, int n, float scale) {
    Vector highest = all(-1e30f);
    for (int i = 0; i < n; i += 16) highest = _mm512_max_ps(highest, load(x + i));
    highest = all(_mm512_reduce_max_ps(highest));
    Vector sum = all(0);
    for (int i = 0; i < n; i += 16) {
        Vector power = exponential((load(x + i) - highest) * all(scale));
        sum += power;
        store(x + i, power);
    }
    Vector inverse = all(1 / _mm512_reduce_add_ps(sum));
    for (int i = 0; i < n; i += 16) store(x + i, load(x + i) * inverse);
}

struct NormWeights { float gain[D], bias[D]; };

struct Norm {
    alignas(64) float standard[T * D], out[T * D], inverse_deviation[T];

    void forward(const float *__restrict in, const NormWeights &weights) {
        for (int t = 0; t < T; t++, in += D) {
            float mean = 0, squares = 0;
            for (int i = 0; i < D; i++) mean += in[i];
            mean /= D;
            for (int i = 0; i < D; i++) squares += (in[i] - mean) * (in[i] - mean);
            float scale = inverse_deviation[t] = 1 / sqrtf(squares / D + 1e-5f);
            for (int i = 0; i < D; i++) {
                standard[t * D + i] = (in[i] - mean) * scale;
                out[t * D + i] = standard[t * D + i] * weights.gain[i] + weights.bias[i];
            }
        }
    }

    void backward(const float *__restrict d_out, const NormWeights &__restrict weights,
                  NormWeights &__restrict d_weights, float *__restrict d_in) {
        for (int t = 0; t < T; t++, d_out += D, d_in += D) {
            const float *z = standard + t * D;
            float sum = 0, product = 0;
            for (int i = 0; i < D; i++) {
                d_weights.gain[i] += d_out[i] * z[i];
                d_weights.bias[i] += d_out[i];
                sum += d_out[i] * weights.gain[i];
                product += d_out[i] * weights.gain[i] * z[i];
            }
            for (int i = 0; i < D; i++)
                d_in[i] += inverse_deviation[t] * (d_out[i] * weights.gain[i] - (sum + z[i] * product) / D);
        }
    }
};

template <int OUT, int IN>
struct Linear {
    Packed<OUT * IN / 2> for_forward, for_backward;

    void pack(const float *weights) {
        for_forward.pair_transposed(weights, IN, OUT, IN);
        for_backward.pair_rows(weights, IN, OUT, IN);
    }

    void forward(const float *in, float *out, Result result) {
        multiply<PLAIN>(T, OUT, IN, in, IN, for_forward, out, OUT, result);
    }

    void backward(const float *d_out, const float *in, float *d_weights, float *d_in) {
        multiply<PLAIN>(T, IN, OUT, d_out, OUT, for_backward, d_in, IN, SET);
        scratch.pair_rows(in, IN, T, IN);
        multiply<TRANSPOSED>(OUT, IN, T, d_out, OUT, scratch, d_weights, IN, ADD);
    }
};

// The weights are in the order of PyTorch's `parameters()`.
struct BlockWeights {
    NormWeights attention_norm;
    float attention_in[QKV * D], attention_out[D * D];
    NormWeights mlp_norm;
    float mlp_in[HIDDEN * D], mlp_in_bias[HIDDEN], mlp_out[D * HIDDEN], mlp_out_bias[D];
};

struct Weights {
    float tokens[V * D], positions[T * D];
    BlockWeights blocks[LAYERS];
    NormWeights last_norm;
};

struct Block {
    Linear<QKV, D> attention_in;
    Linear<D, D> attention_out;
    Linear<HIDDEN, D> mlp_in;
    Linear<D, HIDDEN> mlp_out;
    Norm attention_norm, mlp_norm;
    alignas(64) float qkv[T * QKV], attention[HEADS][T * T], attended[T * D], hidden[T * HIDDEN];

    void pack(const BlockWeights &weights) {
        attention_in.pack(weights.attention_in);
        attention_out.pack(weights.attention_out);
        mlp_in.pack(weights.mlp_in);
        mlp_out.pack(weights.mlp_out);
    }

    void attend(int head) {
        float *queries = qkv + HEAD * head, *keys = queries + D, *values = keys + D;
        // The second half of each key comes from the token before.
        for (int t = T - 1; t >= 0; t--) store(keys + t * QKV + 16, t ? load(keys + (t - 1) * QKV + 16) : all(0));
        scratch.pair_transposed(keys, QKV, T, HEAD);
        multiply<PLAIN>(T, T, HEAD, queries, QKV, scratch, attention[head], T, SET);
        for (int t = 0; t < T; t++) {
            float *row = attention[head] + t * T;
            int end = (t / 16 + 1) * 16;
            _mm512_mask_storeu_ps(row + end - 16, (__mmask16)(0xfffe << t % 16), all(-1e9f));
            softmax(row, end, ATTENTION_SCALE);
            for (int later = end; later < T; later += 16) store(row + later, all(0));
        }
        scratch.pair_rows(values, QKV, T, HEAD);
        multiply<PLAIN>(T, HEAD, T, attention[head], T, scratch, attended + HEAD * head, D, SET);
    }

    void attend_backward(int head, const float *d_attended, float *d_qkv) {
        alignas(64) static float d_scores[T * T];
        float *queries = qkv + HEAD * head, *keys = queries + D, *values = keys + D;
        float *d_queries = d_qkv + HEAD * head, *d_keys = d_queries + D, *d_values = d_keys + D;
        scratch.pair_rows(d_attended + HEAD * head, D, T, HEAD);
        multiply<TRANSPOSED>(T, HEAD, T, attention[head], T, scratch, d_values, QKV, SET);
        scratch.pair_transposed(values, QKV, T, HEAD);
        multiply<PLAIN>(T, T, HEAD, d_attended + HEAD * head, D, scratch, d_scores, T, SET);
        for (int t = 0; t < T; t++) {
            float *shares = attention[head] + t * T, *row = d_scores + t * T, mean = 0;
            for (int j = 0; j < T; j++) mean += shares[j] * row[j];
            for (int j = 0; j < T; j++) row[j] = shares[j] * (row[j] - mean) * ATTENTION_SCALE;
        }
        scratch.pair_rows(keys, QKV, T, HEAD);
        multiply<PLAIN>(T, HEAD, T, d_scores, T, scratch, d_queries, QKV, SET);
        scratch.pair_rows(queries, QKV, T, HEAD);
        multiply<TRANSPOSED>(T, HEAD, T, d_scores, T, scratch, d_keys, QKV, SET);
        for (int t = 0; t < T; t++) store(d_keys + t * QKV + 16, t < T - 1 ? load(d_keys + (t + 1) * QKV + 16) : all(0));
    }

    void forward(float *x, const BlockWeights &weights) {
        attention_norm.forward(x, weights.attention_norm);
        attention_in.forward(attention_norm.out, qkv, SET);
        for (int head = 0; head < HEADS; head++) attend(head);
        attention_out.forward(attended, x, ADD);
        mlp_norm.forward(x, weights.mlp_norm);
        mlp_in.forward(mlp_norm.out, hidden, SET);
        for (int t = 0; t < T; t++) {
            float *row = hidden + t * HIDDEN;
            for (int i = 0; i < HIDDEN; i++) row[i] = fmaxf(0, row[i] + weights.mlp_in_bias[i]);
            for (int i = 0; i < D; i++) x[t * D + i] += weights.mlp_out_bias[i];
        }
        mlp_out.forward(hidden, x, ADD);
    }

    void backward(float *d_x, const BlockWeights &weights, BlockWeights &d_weights) {
        alignas(64) static float d_wide[T * HIDDEN], d_narrow[T * D];
        mlp_out.backward(d_x, hidden, d_weights.mlp_out, d_wide);
        for (int t = 0; t < T; t++) {
            float *row = d_wide + t * HIDDEN;
            for (int i = 0; i < D; i++) d_weights.mlp_out_bias[i] += d_x[t * D + i];
            for (int i = 0; i < HIDDEN; i++) {
                row[i] = hidden[t * HIDDEN + i] > 0 ? row[i] : 0;
                d_weights.mlp_in_bias[i] += row[i];
            }
        }
        mlp_in.backward(d_wide, mlp_norm.out, d_weights.mlp_in, d_narrow);
        mlp_norm.backward(d_narrow, weights.mlp_norm, d_weights.mlp_norm, d_x);
        attention_out.backward(d_x, attended, d_weights.attention_out, d_narrow);
        for (int head = 0; head < HEADS; head++) attend_backward(head, d_narrow, d_wide);
        attention_in.backward(d_wide, attention_norm.out, d_weights.attention_in, d_narrow);
        attention_norm.backward(d_narrow, weights.attention_norm, d_weights.attention_norm, d_x);
    }
};

// The model

alignas(64) static Block blocks[LAYERS];
alignas(64) static Linear<LOGIT_COLUMNS, D> output[V / LOGIT_COLUMNS];

// Return the loss of the `states`, whose next tokens are `labels`. Also find the gradients, if `d_tokens` is given.
static double output_loss(const float *states, const int *labels, float *d_states, float *d_tokens) {
    alignas(64) static float logits[LOGIT_ROWS * LOGIT_STRIDE];
    for (int c = 0; c < V; c += LOGIT_COLUMNS) {
        const auto &tokens = output[c / LOGIT_COLUMNS].for_forward;
        multiply<PLAIN>(LOGIT_ROWS, LOGIT_COLUMNS, D, states, D, tokens, logits + c, LOGIT_STRIDE, SET);
    }
    double loss = 0;
    for (int t = 0; t < LOGIT_ROWS; t++) {
        float *row = logits + t * LOGIT_STRIDE;
        if (labels[t] < 0) {
            memset(row, 0, V * sizeof *row);
            continue;
        }
        softmax(row, V, 1);
        loss -= logf(row[labels[t]]);
        row[labels[t]] -= 1;
    }
    if (!d_tokens) return loss;
    scratch.pair_rows(states, D, LOGIT_ROWS, D);
    for (int c = 0; c < V; c += LOGIT_COLUMNS) {
        const auto &tokens = output[c / LOGIT_COLUMNS].for_backward;
        multiply<PLAIN>(LOGIT_ROWS, D, LOGIT_COLUMNS, logits + c, LOGIT_STRIDE, tokens, d_states, D, c ? ADD : SET);
        multiply<TRANSPOSED>(LOGIT_COLUMNS, D, LOGIT_ROWS, logits + c, LOGIT_STRIDE, scratch, d_tokens + c * D, D, ADD);
    }
    return loss;
}

static double window_loss(const int *window, const Weights &weights, Weights *gradient) {
    alignas(64) static float x[T * D], d_states[T * D];
    alignas(64) static Norm last_norm;
    for (int t = 0; t < T; t++)
        for (int i = 0; i < D; i++)
            x[t * D + i] = weights.tokens[std::max(window[t], 0) * D + i] + weights.positions[t * D + i];
    for (int k = 0; k < LAYERS; k++) blocks[k].forward(x, weights.blocks[k]);
    last_norm.forward(x, weights.last_norm);
    double loss = 0;
    for (int t = 0; t < T; t += LOGIT_ROWS)
        loss += output_loss(last_norm.out + t * D, window + t + 1, d_states + t * D, gradient ? gradient->tokens : nullptr);
    if (!gradient) return loss;
    float *d_x = x;
    memset(d_x, 0, sizeof x);
    last_norm.backward(d_states, weights.last_norm, gradient->last_norm, d_x);
    for (int k = LAYERS - 1; k >= 0; k--) blocks[k].backward(d_x, weights.blocks[k], gradient->blocks[k]);
    for (int t = 0; t < T; t++)
        for (int i = 0; i < D; i++) {
            gradient->tokens[std::max(window[t], 0) * D + i] += d_x[t * D + i];
            gradient->positions[t * D + i] += d_x[t * D + i];
        }
    return loss;
}

// Return the summed loss in nats of `count` windows of T + 1 tokens. Add its gradient to `gradient`, unless null.
extern "C" double summed_loss(const Weights *weights, const int *windows, int count, Weights *gradient) {
    unsigned int mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);  // denormal numbers are slow, and count as zero
    for (int k = 0; k < LAYERS; k++) blocks[k].pack(weights->blocks[k]);
    for (int c = 0; c < V; c += LOGIT_COLUMNS) output[c / LOGIT_COLUMNS].pack(weights->tokens + c * D);
    double loss = 0;
    for (int k = 0; k < count; k++) loss += window_loss(windows + k * (T + 1), *weights, gradient);
    _mm_setcsr(mode);
    return loss;
}
