// Reads the packed numbers of an encoding's operands as float32.
#pragma once

#include "kernels/encoding.h"
#include "kernels/number.h"

namespace tensorsmith_kernels {

using Bytes = TS_DEVICE const u8*;
using Table = TS_DEVICE const float*;

// Of byte `at` of a line.
TS_FUNCTION u64 place_in(TS_CONSTANT Field& field, u32 batch, u32 line, u64 at) {
  const u64 start = field.offset + batch * field.batch_step;
  if (field.interleaves != 0) return start + at / 4 * field.line_step + u64(line) * 4 + at % 4;
  return start + line * field.line_step + at;
}

// `at` counts the field's own rows and columns, and not the weight's.
TS_FUNCTION u64 bits_at(Bytes base, TS_CONSTANT Field& field, Spot at) {
  u32 line = field.runs_down != 0 ? at.column : at.row;
  u32 i = field.runs_down != 0 ? at.row : at.column;
  if (field.order == kHighNibbleFirst) i ^= 1;
  if (field.order == kEvenThenOdd) i = (i & ~7U) | (i % 2 * 4) | (i % 8 / 2);
  if (field.order == kTiled) {
    i = i / 4 * 512 + line % 32 * 16 + line % 128 / 32 * 4 + i % 4;
    line /= 128;
  }
  u64 bit = u64(i) * field.bits;
  if (field.order == kWholeWords) {
    const u32 in_word = 32 / field.bits;
    bit = u64(i / in_word) * 32 + u64(i % in_word) * field.bits;
  }
  Bytes first = base + place_in(field, at.batch, line, bit / 8);
  if (field.bits >= 8) return load_bits(first, field.bits / 8);
  u32 pair = *first;
  if (bit % 8 + field.bits > 8)
    pair |= u32(base[place_in(field, at.batch, line, bit / 8 + 1)]) << 8;
  return (pair >> (bit % 8)) & ((1U << field.bits) - 1);
}

TS_FUNCTION float number_of(u64 bits, u32 type) {
  if (type == kUInt8) return float(i32(bits));
  if (type == kFloat32) return float_of(u32(bits));
  if (type == kBFloat16) return float_of(u32(bits) << 16);
  if (type == kFloat16) return float_of(widen_float(u32(bits), kFloat16));
  return float_of(u32(cast_bits(bits, type, kFloat32)));
}

TS_FUNCTION Spot within(TS_CONSTANT Field& field, Spot at) {
  const Spot own = {at.batch, at.row / field.rows_each, at.column / field.columns_each};
  return own;
}

TS_FUNCTION Table table_of(Bytes base, TS_CONSTANT Field& table) {
  return reinterpret_cast<Table>(base + table.offset);
}

// In a table of sixteen. GCC keeps that in registers only if it is told to shuffle.
template <typename Code>
TS_FUNCTION void look_up(Table table, TS_THREAD const Code* codes, u32 count,
                         TS_THREAD float* out) {
  u32 i = 0;
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__) && !defined(__METAL_VERSION__)
  using Floats = float __attribute__((vector_size(32)));
  using Indexes = i32 __attribute__((vector_size(32)));
  Floats halves[2];
  memcpy(halves, table, sizeof halves);
  for (; i + kStrip <= count; i += kStrip) {
    Indexes indexes[kStrip / 8];
    for (u32 j = 0; j < kStrip; ++j) reinterpret_cast<i32*>(indexes)[j] = i32((codes + i)[j]);
    for (u32 j = 0; j < kStrip / 8; ++j) {
      const Floats found = __builtin_shuffle(halves[0], halves[1], indexes[j]);
      memcpy(out + i + 8 * j, &found, sizeof found);
    }
  }
#endif
  for (; i < count; ++i) out[i] = table[codes[i]];
}

// Numbers of up to 8 bits, a byte each. Whole bytes of a line along a row are taken in bulk.
template <u32 Most>
TS_FUNCTION void unpack(Bytes base, TS_CONSTANT Field& field, Spot at, u32 count,
                        TS_THREAD u8* codes) {
  const u32 bits = field.bits;
  const u64 bit = u64(at.column) * bits;
  if (field.runs_down != 0 || field.order > kHighNibbleFirst ||
      bit % (field.interleaves != 0 ? 32 : 8) != 0) {
    for (u32 i = 0; i < count; ++i, ++at.column) codes[i] = u8(bits_at(base, field, at));
    return;
  }
  u32 words[Most / 4 + 1];
  TS_THREAD u8* packed = bits == 8 ? codes : reinterpret_cast<TS_THREAD u8*>(words);
  Bytes from = base + place_in(field, at.batch, at.row, bit / 8);
  const u64 size = (count * bits + 7) / 8;
  if (field.interleaves != 0) {
    for (u64 i = 0; 4 * i < size; ++i) words[i] = u32(load_bits(from + i * field.line_step, 4));
    for (u64 i = 0; bits == 8 && i < size; ++i) codes[i] = u8(words[i / 4] >> (i % 4 * 8));
  } else {
    for (u64 i = 0; i < size; ++i) packed[i] = from[i];
  }
  if (bits == 4 && field.order == kHighNibbleFirst) {
    for (u64 i = 0; i < size; ++i) {
      codes[2 * i] = packed[i] >> 4;
      codes[2 * i + 1] = packed[i] & 15;
    }
  } else if (bits == 4) {
    for (u64 i = 0; i < size; ++i) {
      codes[2 * i] = packed[i] & 15;
      codes[2 * i + 1] = packed[i] >> 4;
    }
  } else if (bits < 8) {
    packed[size] = 0;
    for (u32 i = 0, start = 0; i < count; ++i, start += bits) {
      const u32 pair = packed[start / 8] | u32(packed[start / 8 + 1]) << 8;
      codes[i] = u8((pair >> (start % 8)) & ((1U << bits) - 1));
    }
  }
}

// The float8 formats with no branch, so that the loop is vectorised. 1 - Bias is their least
// exponent. A code is read as if it were normal, and then as if not, and the smaller size is right.
template <u32 FractionBits, u32 Bias, u32 FirstSpecial>
TS_FUNCTION void widen_bytes(TS_THREAD const u8* codes, u32 count, TS_THREAD float* out) {
  for (u32 i = 0; i < count; ++i) {
    const u32 word = u32(codes[i]) << 24;
    const i32 size = i32(word << 1 >> (2 + FractionBits));
    const i32 normal = size + i32((127 - Bias) << 23);
    const i32 small = i32(bits_of(2 * float_of(u32(normal)) - float_of((128 - Bias) << 23)));
    const u32 special = size >= i32(FirstSpecial << (23 - FractionBits)) ? u32(kFloatInfinity) : 0;
    out[i] = float_of((word & 0x80000000) | u32(small < normal ? small : normal) | special);
  }
}

// `count` numbers along one of the field's rows, through `table` if that is present.
template <u32 Most>
TS_FUNCTION void read_run(Bytes base, TS_CONSTANT Field& field, TS_CONSTANT Field& table, Spot at,
                          u32 count, TS_THREAD float* out) {
  const u32 type = field.type;
  if (field.bits > 8) {
    const u32 width = field.bits / 8;
    const bool is_down = field.runs_down != 0;
    const u64 step = is_down ? field.line_step : width;
    Bytes from = base + place_in(field, at.batch, is_down ? at.column : at.row,
                                 u64(is_down ? at.row : at.column) * width);
    for (u32 i = 0; i < count; ++i) out[i] = number_of(load_bits(from + i * step, width), type);
    return;
  }
  u8 codes[Most];
  unpack<Most>(base, field, at, count, codes);
  if (table.bits != 0 && field.bits == 4) {
    look_up(table_of(base, table), codes, count, out);
  } else if (table.bits != 0) {
    for (u32 i = 0; i < count; ++i) out[i] = table_of(base, table)[codes[i]];
  } else if (type == kUInt8 || type == kInt8) {
    const i32 sign = type == kInt8 ? 128 : 0;
    for (u32 i = 0; i < count; ++i) out[i] = float((codes[i] ^ sign) - sign);
  } else if (type == kE4M3FN) {
    widen_bytes<3, 7, 0x7f>(codes, count, out);
  } else if (type == kE5M2) {
    widen_bytes<2, 15, 0x7c>(codes, count, out);
  } else {
    for (u32 i = 0; i < count; ++i) out[i] = float_of(widen_float(codes[i], type));
  }
}

}  // namespace tensorsmith_kernels
