// out = activation((x - mean) / sqrt(variance + eps) * weight + bias), where the mean and the
// variance are over all the rows of a group of columns. It is bound by memory bandwidth.
//
// Each block of rows gives every column's mean, and its squares about that mean, in float32. The
// blocks are then merged in order, in float64, so the threads do not change the result.
#pragma once

#include "rowwise.h"

namespace rbln {
namespace {

// Few enough that a block is still in L2 for its second pass, and that its sums lose little.
constexpr int kNormBlockRows = 64;

class GroupNormJob {
 public:
  GroupNormJob(const GroupNorm& op, ThreadPool& pool)
      : op_(op),
        pool_(pool),
        width_(op.x.width),
        padded_(round_up(width_, kLanes)),
        blocks_(ceil_div(op.x.count, kNormBlockRows)),
        means_(static_cast<float*>(
            pool.partials.reserve(sizeof(float) * 2 * padded_ * (blocks_ + 1)))),
        factors_(means_ + padded_) {}

  void run() const {
    pool_.run(blocks_, [&](int block, void*) { measure(block); });
    pool_.run(op_.groups, [&](int group, void*) { merge(group); });
    dispatch_activation(op_.activation, [&]<Activation Kind>() {
      for_each_row(op_.x, pool_, [&](int row) {
        for (int i = 0; i < width_; i += kLanes) {
          const int left = width_ - i;
          const V centred = load(op_.x[row] + i, left) - load(means_ + i, left);
          const V y = fma(centred, load(factors_ + i, left), load(op_.bias + i, left));
          store(op_.out[row] + i, activate(y, Kind), left);
        }
      });
    });
  }

 private:
  float* block_means(int block) const { return means_ + 2 * padded_ * (block + 1); }
  float* block_squares(int block) const { return block_means(block) + padded_; }
  int block_rows(int block) const {
    return imin(kNormBlockRows, op_.x.count - block * kNormBlockRows);
  }

  void measure(int block) const {
    const int first = block * kNormBlockRows, rows = block_rows(block);
    float *means = block_means(block), *squares = block_squares(block);
    std::memset(means, 0, sizeof(float) * 2 * padded_);
    for (int row = first; row < first + rows; ++row) {
      for (int i = 0; i < width_; i += kLanes) {
        store(means + i, load(means + i) + load(op_.x[row] + i, width_ - i));
      }
    }
    for (int i = 0; i < width_; i += kLanes) store(means + i, load(means + i) / float(rows));
    for (int row = first; row < first + rows; ++row) {
      for (int i = 0; i < width_; i += kLanes) {
        const V centred = load(op_.x[row] + i, width_ - i) - load(means + i);
        store(squares + i, fma(centred, centred, load(squares + i)));
      }
    }
  }

  void merge(int group) const {
    const int size = width_ / op_.groups, first = group * size;
    const double count = double(op_.x.count) * size;
    double mean = 0, squares = 0;
    for (int block = 0; block < blocks_; ++block) {
      for (int i = first; i < first + size; ++i) {
        mean += double(block_means(block)[i]) * block_rows(block);
      }
    }
    mean /= count;
    for (int block = 0; block < blocks_; ++block) {
      for (int i = first; i < first + size; ++i) {
        const double apart = block_means(block)[i] - mean;
        squares += block_squares(block)[i] + apart * apart * block_rows(block);
      }
    }
    for (int i = first; i < first + size; ++i) {
      means_[i] = mean;
      factors_[i] = op_.weight[i] / __builtin_sqrt(squares / count + op_.eps);
    }
  }

  const GroupNorm& op_;
  ThreadPool& pool_;
  const int width_;
  const size_t padded_;
  const int blocks_;
  float *const means_, *const factors_;  // for each column; the blocks' figures follow them
};

void group_norm(const GroupNorm& op, ThreadPool& pool) { GroupNormJob(op, pool).run(); }

}  // namespace
}  // namespace rbln
