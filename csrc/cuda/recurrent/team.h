// The blocks that share one direction of one tile of batch rows, each owning Config::units hidden units.
//
// A team is a lone block, a cluster that writes into its members' shared memory, or part of a cooperative grid that
// meets in global memory. In each round every block sends to all and then waits for all, so none can get more than
// one round ahead of another. Two buffers, used in turn, are therefore enough.
#pragma once

#include "cuda/recurrent/layer.h"
#include "cuda/recurrent/matrix.h"

namespace fastpose::recurrent {

template <class Config>
struct Team {
  static constexpr int size = Config::team, units = Config::units;
  static constexpr bool is_cluster = Config::cluster > 1, is_grid = size > 1 && !is_cluster;

  // The forward pass sends all peers the same operands, and the backward pass each its own sums.
  static constexpr bool broadcasts = !Config::backward;
  using Element = Either<broadcasts, typename Arithmetic<Config>::Operand, RealOf<Config>>;
  static constexpr int width = 16 / sizeof(Element), pieces = units / width;
  using Piece = Pack<Element, width>;

  // Thread i looks after hidden unit i % units of batch rows i / units, that plus `lanes`, and so on.
  static constexpr int lanes = Config::threads / units;
  static FASTPOSE_MATH int lane() { return threadIdx.x / units; }
  static FASTPOSE_MATH int column() { return threadIdx.x % units; }

  // In a cluster it also takes one piece to one peer, for every `couriers`-th batch row.
  static constexpr int couriers = Config::threads / (size * pieces);
  static_assert(!is_cluster || couriers > 0);
  static FASTPOSE_MATH int courier_row() { return threadIdx.x / pieces / size; }
  static FASTPOSE_MATH int courier_peer() { return threadIdx.x / pieces % size; }
  static FASTPOSE_MATH int courier_column() { return threadIdx.x % pieces * width; }

  const ScanArguments<Config>& args;
  int rank, direction, tile, rows;
  unsigned round = 0;
  int peer, trips, expected_bytes;
  Mailbox* mailboxes;

  FASTPOSE_MATH explicit Team(const ScanArguments<Config>& args) : args(args) {
    const int index = blockIdx.x / size + args.first_team, reverses = args.directions - 1;
    rank = blockIdx.x % size, direction = index & reverses, tile = index >> reverses;
    rows = min(args.tile_rows, args.batch - tile * args.tile_rows);
    // The vectors' padding meets zero weights, but must not be NaN.
    for (int i = threadIdx.x; i < Config::operands_bytes / 16; i += Config::threads)
      shared_at<Pack<int, 4>>(Config::operands_at)[i] = {};
    if constexpr (is_cluster) {
      const bool carries = courier_row() < couriers && !(broadcasts && courier_peer() == rank);
      peer = pin(courier_peer()), trips = pin(carries ? ceil_div(rows - courier_row(), couriers) : 0);
      // The last thread has the fewest rows to carry.
      expected_bytes = pin(threadIdx.x == Config::threads - 1 ? rows * (size - broadcasts) * pieces * 16 : 0);
      mailboxes = pin_shared(shared_memory<Mailbox>());
      if (threadIdx.x < 2) open_mailbox(mailboxes + threadIdx.x);
      cluster_sync();
    } else {
      __syncthreads();
    }
  }

  // In a cluster: puts piece(trip) at the place `to + trip * couriers * stride` in this thread's peer.
  template <class Payload>
  FASTPOSE_MATH void deliver(Element* to, int stride, Payload piece) const {
    Mailbox* mailbox = mailboxes + round % 2;
    constexpr int most_trips = ceil_div(Config::capacity, couriers);
#pragma unroll(most_trips <= 4 ? most_trips : 1)
    for (int trip = 0; trip < most_trips && trip < trips; ++trip)
      send(to + trip * couriers * stride, __builtin_bit_cast(Pack<unsigned, 4>, piece(trip)).value, mailbox, peer);
    if (expected_bytes) expect_bytes(mailbox, expected_bytes);
  }

  // In a grid: leaves piece(n, peer, column) for each peer, or once for all.
  template <class Payload>
  FASTPOSE_MATH void post(Payload piece) const {
    constexpr int peers = broadcasts ? 1 : size;
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < rows * peers * pieces; i += Config::threads) {
      const int column = i % pieces * width, to = i / pieces % peers, n = i / pieces / peers;
      store_pack(meeting_place(to) + (n * size + rank) * units + column, piece(n, to, column));
    }
    __syncthreads();
    if (threadIdx.x == 0) count_up(counter());
  }

  // Ends the round. `to[n * stride + sender * units + column]` then holds what each block has sent.
  FASTPOSE_MATH void receive(Element* to, int stride) {
    if constexpr (is_cluster) wait_for_round(mailboxes + round % 2, round / 2);
    if constexpr (is_grid) {
      if (threadIdx.x == 0) wait_for_count(counter(), (round + 1) * size);
      __syncthreads();
      const Element* from = meeting_place(broadcasts ? 0 : rank);
#pragma unroll 4
      for (unsigned i = threadIdx.x; i < rows * size * pieces; i += Config::threads)
        copy_async<16>(to + i / (size * pieces) * stride + i % (size * pieces) * width, from + i * width);
      commit_copies();
      wait_for_copies<0>();
      __syncthreads();
    }
    ++round;
  }

 private:
  // (capacity, size * units) for each receiver.
  FASTPOSE_MATH Element* meeting_place(int receiver) const {
    char* buffer = args.exchange + (blockIdx.x / size * 2LL + round % 2) * Config::exchange_bytes;
    return reinterpret_cast<Element*>(buffer) + receiver * Config::capacity * size * units;
  }

  FASTPOSE_MATH unsigned* counter() const { return args.counters + (blockIdx.x / size + args.first_team) * 32; }
};

// A forward product. Each block has made a slice of the vectors, gets the rest, and makes a slice of the results.
template <class Config, class Matrix>
struct Gather {
  using Group = Team<Config>;
  using Operand = typename Matrix::Operand;
  static constexpr int stride = Matrix::operand_stride;

  Group& team;
  Matrix matrix;
  Operand *own, *carried;
  const RealOf<Config>* results;

  FASTPOSE_MATH Gather(Group& team, const typename Config::W* weights)
      : team(team), matrix(weights, team.rank * Group::units, team.rows) {
    Operand* slice = Matrix::vectors() + team.rank * Group::units;
    own = pin_shared(slice + Group::lane() * stride + Group::column());
    if (Group::is_cluster) carried = pin_shared(slice + Group::courier_row() * stride + Group::courier_column());
    results = pin_shared(Matrix::sums(0, Group::lane()) + Group::column());
  }

  FASTPOSE_MATH int buffer() const { return team.round % Matrix::buffers * Config::capacity * stride; }

  FASTPOSE_MATH void put(int item, RealOf<Config> value) const {
    own[buffer() + item * Group::lanes * stride] = Arithmetic<Config>::round(value);
  }

  FASTPOSE_MATH void send() const {
    __syncthreads();
    if constexpr (Group::is_cluster) {
      Operand* place = carried + buffer();
      team.deliver(place, stride,
                   [&](int trip) { return load_pack<Group::width>(place + trip * Group::couriers * stride); });
    } else if constexpr (Group::is_grid) {
      team.post([&](int n, int, int column) {
        return load_pack<Group::width>(Matrix::vectors() + n * stride + team.rank * Group::units + column);
      });
    }
  }

  FASTPOSE_MATH void multiply() {
    const int offset = buffer();
    team.receive(Matrix::vectors(), stride);
    matrix.multiply(offset);
    __syncthreads();
  }

  FASTPOSE_MATH RealOf<Config> result(int item, int gate = 0) const {
    return Matrix::template total<1>(results + item * Group::lanes * Matrix::sum_stride + gate * Group::units)[0];
  }
};

// A backward product. Each block multiplies its own slice of the vectors, and gets the sum for its own units.
template <class Config, class Matrix>
struct Scatter {
  using Group = Team<Config>;
  using Real = RealOf<Config>;
  // An odd multiple of `units` spreads the rows over the banks.
  static constexpr int stride = (Group::size | 1) * Group::units;

  Group& team;
  Matrix matrix;
  typename Matrix::Operand* own;
  const Real *results, *carried;
  Real* destination;

  static FASTPOSE_MATH Real* inbox() { return shared_at<Real>(Config::inbox_at); }

  // A matrix with fewer rows than the team has units leaves the other results undefined, and no thread uses them.
  static FASTPOSE_MATH const Real* sums(int n, int m) {
    return Matrix::sums(0, n) + (Matrix::height >= Group::size * Group::units || m < Matrix::height ? m : 0);
  }

  FASTPOSE_MATH Scatter(Group& team, const typename Config::W* weights)
      : team(team), matrix(weights, team.rank * Group::units, team.rows) {
    const int lane = Group::lane(), column = Group::column();
    own = pin_shared(Matrix::vectors() + lane * Matrix::operand_stride + column);
    results = pin_shared(Group::size == 1 ? sums(lane, column) : inbox() + lane * stride + column);
    if (Group::is_cluster) {
      const int n = Group::courier_row(), piece = Group::courier_column();
      carried = pin_shared(sums(n, Group::courier_peer() * Group::units + piece));
      destination = pin_shared(inbox() + n * stride + team.rank * Group::units + piece);
    }
  }

  static FASTPOSE_MATH int buffer(unsigned round) {
    return Group::is_cluster ? round % 2 * Config::capacity * stride : 0;
  }

  FASTPOSE_MATH void put(int item, Real value, int gate = 0) const {
    own[item * Group::lanes * Matrix::operand_stride + gate * Group::units] = Arithmetic<Config>::round(value);
  }

  FASTPOSE_MATH void multiply_and_send() const {
    __syncthreads();
    matrix.multiply(0);
    __syncthreads();
    if constexpr (Group::is_cluster) {
      team.deliver(destination + buffer(team.round), stride, [&](int trip) {
        return Matrix::template total<Group::width>(carried + trip * Group::couriers * Matrix::sum_stride);
      });
    } else if constexpr (Group::is_grid) {
      team.post([&](int n, int peer, int column) {
        return Matrix::template total<Group::width>(sums(n, peer * Group::units + column));
      });
    }
  }

  FASTPOSE_MATH void receive() { team.receive(inbox(), stride); }

  FASTPOSE_MATH Real result(int item) const {
    if constexpr (Group::size == 1) {
      return Matrix::template total<1>(results + item * Group::lanes * Matrix::sum_stride)[0];
    } else {
      const Real* terms = results + buffer(team.round - 1) + item * Group::lanes * stride;
      Real total[2] = {terms[0], terms[Group::units]};
#pragma unroll
      for (int sender = 2; sender < Group::size; ++sender) total[sender % 2] += terms[sender * Group::units];
      return total[0] + total[1];
    }
  }
};

}  // namespace fastpose::recurrent
