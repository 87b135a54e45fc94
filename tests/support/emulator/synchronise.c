/* Barriers, mbarriers, fences, and the instructions by which the lanes of a warp exchange values. */
#include "machine.h"

static u32 *cleared(u32 *seen) {
    return seen ? memset(seen, 0, block.agents * sizeof *seen) : allocate(&block.arena, block.agents * sizeof *seen);
}

void reset_barriers(void) { block.mbarrier_count = 0; }

/* A barrier counts whole warps. With no count it waits for every warp that has not exited. */
static void open_if_full(Barrier *b) {
    u32 live = 0;
    for (u32 n = 0; n < block.warp_count; n++) live += 32 * (block.warps[n].live != 0);
    if (!b->arrived || b->arrived < (b->expected ? b->expected : live)) return;
    EACH_LANE(b->waiting) {
        Warp *w = &block.warps[l];
        const Instruction *i = w->held_at;
        const u32 result = HAS(popc) ? b->votes : HAS(and) ? b->votes == b->voters : b->votes > 0;
        if (*i->opcode->operands == 'd') ALL_LANES IN(0)[l] = result;
        observe(w, w->live, b->seen);
        w->held_at = NULL;
    }
    *b = (Barrier){.seen = cleared(b->seen)};
    block.idle_rounds = 0;
}

void after_warp_exit(void) { for (int n = 0; n < 16; n++) open_if_full(&block.barriers[n]); }

static void barrier(Warp *w, const Instruction *i, u32 lanes) {
    const int reduces = *i->opcode->operands == 'd', first = FIRST(lanes);
    const u32 name = IN(reduces)[first], expected = i->count > 1 + 2 * reduces ? IN(reduces + 1)[first] : 0;
    if (name > 15 || expected % 32) fault(w, first, "there is no barrier %u of %u threads", name, expected);
    Barrier *b = &block.barriers[name];
    const u32 all = 32 * block.warp_count;
    if (b->arrived && (b->expected ? b->expected : all) != (expected ? expected : all))
        fault(w, first, "the threads at barrier %u disagree on their number", name);
    if (!b->seen) b->seen = cleared(NULL);
    publish(w, lanes, b->seen);
    b->arrived += 32, b->expected = expected;
    if (reduces) {
        b->votes += __builtin_popcount(lanes & true_lanes(IN(i->count - 1), i->op[i->count - 1].negated));
        b->voters += __builtin_popcount(lanes);
    }
    if (!HAS(arrive)) b->waiting |= 1u << w->index, w->held_at = i;
    open_if_full(b);
}

static void warp_barrier(Warp *w, const Instruction *i, u32 lanes) {
    u32 *seen = empty_clock();
    publish(w, lanes, seen), observe(w, lanes, seen);
}

static MBarrier *find_mbarrier(u32 address) {
    for (MBarrier *m = block.mbarriers; m < block.mbarriers + block.mbarrier_count; m++)
        if (m->address == address) return m;
    return NULL;
}

MBarrier *mbarrier_at(Warp *w, const Instruction *i, int operand, int lane) {
    const u32 address = shared_address(w, i, operand, lane, 8, 8);
    note_mbarrier_use(w, lane, address);
    return find_mbarrier(address);
}

u32 mbarrier_agent(const MBarrier *m) { return MBARRIER_AGENTS + (m - block.mbarriers); }

static void mbarrier_init(Warp *w, const Instruction *i, u32 lanes) {
    EACH_LANE(lanes) {
        const u32 address = shared_address(w, i, 0, l, 8, 8), count = IN(1)[l];
        if (!count || count >> 20) fault(w, l, "an mbarrier cannot count %u arrivals", count);
        note_write(w, l, address, 8, MBARRIER, NULL);
        MBarrier *m = find_mbarrier(address);
        if (!m && block.mbarrier_count == MOST_MBARRIERS) fault(w, l, "unsupported: over %d mbarriers", MOST_MBARRIERS);
        const u32 epoch = m ? m->epoch + 1 : 1;
        if (!m) m = &block.mbarriers[block.mbarrier_count++];
        *m = (MBarrier){address, count, count, .epoch = epoch, .arriving = cleared(m->arriving),
                        .completed = cleared(m->completed)};
    }
}

static void mbarrier_invalidate(Warp *w, const Instruction *i, u32 lanes) {
    EACH_LANE(lanes) restamp(mbarrier_at(w, i, 0, l)->address, 8, UNWRITTEN, 0, 0);
}

/* Ends the phase if every arrival and every byte has come. */
void settle(MBarrier *m) {
    if (m->pending || m->bytes) return;
    m->arriving[mbarrier_agent(m)] = m->epoch++;
    memcpy(m->completed, m->arriving, block.agents * sizeof(u32));
    m->phase++, m->pending = m->expected;
    for (u32 n = 0; n < block.warp_count; n++) block.warps[n].polling = 0;
    block.idle_rounds = 0;
}

static void expect_bytes(Warp *w, int lane, MBarrier *m, u32 bytes) {
    if ((m->bytes += bytes) >= 1 << 20) fault(w, lane, "an mbarrier cannot expect %lld bytes", (long long)m->bytes);
}

static void arrive(Warp *w, int lane, MBarrier *m, u32 count) {
    if (count > m->pending) fault(w, lane, "more arrivals than the mbarrier's count of %u", m->expected);
    m->pending -= count;
    settle(m);
}

static void mbarrier_arrive(Warp *w, const Instruction *i, u32 lanes) {
    EACH_LANE(lanes) {
        MBarrier *m = mbarrier_at(w, i, 1, l);
        const u32 operand = i->count > 2 ? IN(2)[l] : 1;
        if (HAS(expect_tx)) expect_bytes(w, l, m, operand);
        publish(w, 1u << l, m->arriving);
        IN(0)[l] = m->phase;
        arrive(w, l, m, HAS(expect_tx) ? 1 : operand);
    }
}

static void mbarrier_expect(Warp *w, const Instruction *i, u32 lanes) {
    EACH_LANE(lanes) {
        MBarrier *m = mbarrier_at(w, i, 0, l);
        expect_bytes(w, l, m, IN(1)[l]), settle(m);
    }
}

static void arrive_after_copies(Warp *w, const Instruction *i, u32 lanes) {
    EACH_LANE(lanes) {
        MBarrier *m = mbarrier_at(w, i, 0, l);
        finish_copies(w, l, ~0u, mbarrier_agent(m), m->epoch);
        if (HAS(noinc)) arrive(w, l, m, 1);
    }
}

static void mbarrier_wait(Warp *w, const Instruction *i, u32 lanes) {
    MBarrier *m = NULL;
    u32 passed = 0; /* at `m` */
    EACH_LANE(lanes) {
        MBarrier *own = mbarrier_at(w, i, 1, l);
        if (own != m && passed) observe(w, passed, m->completed), passed = 0;
        m = own;
        if (HAS(parity) && (u32)IN(2)[l] > 1) fault(w, l, "a phase's parity is 0 or 1, not %u", (u32)IN(2)[l]);
        if ((IN(0)[l] = (IN(2)[l] ^ m->phase) & 1)) passed |= 1u << l, m->awaited_epoch = m->epoch - 1;
        else w->polling |= 1u << l;
    }
    if (passed) observe(w, passed, m->completed);
}

void check_copies_awaited(void) {
    for (MBarrier *m = block.mbarriers; m < block.mbarriers + block.mbarrier_count; m++)
        if (m->copied_epoch > m->awaited_epoch) {
            block.instruction = m->last_copy;
            fault(&block.warps[m->copier / 32], m->copier % 32, "the block ends before this copy was waited for");
        }
}

static void proxy_fence(Warp *w, const Instruction *i, u32 lanes) { EACH_LANE(lanes) w->proxy_fenced[l] = block.step; }
static void nothing(Warp *w, const Instruction *i, u32 lanes) {}
/* A sleep may last twice its nanoseconds, which at 2 GHz is four cycles each. No other warp runs meanwhile. */
static void pass_time(Warp *w, const Instruction *i, u32 lanes) { block.time += 4ull * (u32)IN(0)[FIRST(lanes)]; }
static void trap(Warp *w, const Instruction *i, u32 lanes) { fault(w, FIRST(lanes), "trap"); }

/* Registers move only within what the block was launched with, and a warp that asks for more waits for ever. */
static void set_registers(Warp *w, const Instruction *i, u32 lanes) {
    const Function *f = block.f;
    const u32 wanted = w->registers = IN(0)[0], bound = f->most_threads ? f->most_threads : block.threads;
    if (wanted < 24 || wanted > 256 || wanted % 8) fault(w, 0, "a thread cannot have %u registers", wanted);
    const u32 most = f->most_registers ? f->most_registers : 65536 / bound / (f->least_blocks ? f->least_blocks : 1);
    u32 total = 0;
    for (u32 n = 0; n < block.warp_count; n++) total += block.warps[n].registers;
    if (total > most / 8 * 8 * block.warp_count)
        fault(w, 0, "deadlock: the warps ask for more than their %u registers a thread", most / 8 * 8);
}

static void shuffle(Warp *w, const Instruction *i, u32 lanes) {
    Row values;
    memcpy(values, IN(1), sizeof values);
    EACH_LANE(lanes) {
        const int lane = l, b = IN(2)[l] & 31, segment = IN(3)[l] >> 8 & 31, base = lane & segment;
        const int limit = base | (IN(3)[l] & 31 & ~segment);
        const int from = HAS(up) ? lane - b : HAS(down) ? lane + b : HAS(bfly) ? lane ^ b : base | (b & ~segment);
        const int inside = HAS(up) ? from >= limit : from <= limit, source = inside ? from : lane;
        IN(0)[l] = lanes >> source & 1 ? values[source] : ~0ull; /* undefined, from a lane that takes no part */
        if (i->op[0].count > 1) PART(0, 1)[l] = inside;
    }
}

static void vote(Warp *w, const Instruction *i, u32 lanes) {
    const u32 yes = lanes & true_lanes(IN(1), i->op[1].negated);
    EACH_LANE(lanes)
        IN(0)[l] = HAS(ballot) ? yes : HAS(all) ? yes == lanes : HAS(any) ? yes != 0 : !yes || yes == lanes;
}

static void match(Warp *w, const Instruction *i, u32 lanes) {
    Row same = {0};
    EACH_LANE(lanes)
        for (int n = 0; n < 32; n++) same[l] |= lanes & (u32)!zero_extend(IN(1)[l] ^ IN(1)[n], i->type.bits) << n;
    EACH_LANE(lanes) IN(0)[l] = same[l];
}

static void reduce(Warp *w, const Instruction *i, u32 lanes) {
    u64 result = IN(1)[FIRST(lanes)];
    EACH_LANE(lanes & (lanes - 1)) result = combine(i, result, IN(1)[l]);
    EACH_LANE(lanes) IN(0)[l] = result;
}

static void elect(Warp *w, const Instruction *i, u32 lanes) {
    EACH_LANE(lanes) IN(0)[l] = FIRST(lanes), PART(0, i->op[0].count - 1)[l] = l == (u32)FIRST(lanes);
}

static void active_mask(Warp *w, const Instruction *i, u32 lanes) { EACH_LANE(lanes) IN(0)[l] = lanes; }

#define MBARRIERS "shared shared::cta b64 cta "
#define REDUCTIONS "cta aligned popc and or u32 pred"
const Opcode SYNCHRONISATION[] = {
    {"bar", barrier, "sS", "cta sync arrive", WHOLE_WARP},
    {"barrier", barrier, "sS", "cta sync arrive aligned", WHOLE_WARP_ANYWHERE},
    {"bar.red", barrier, "dssS", REDUCTIONS, WHOLE_WARP},
    {"barrier.red", barrier, "dssS", REDUCTIONS, WHOLE_WARP},
    {"barrier.cta.red", barrier, "dssS", REDUCTIONS, WHOLE_WARP},
    {"bar.warp.sync", warp_barrier, "s", "", MEMBERS_ANYWHERE},
    {"mbarrier.init", mbarrier_init, "as", MBARRIERS},
    {"mbarrier.inval", mbarrier_invalidate, "a", MBARRIERS},
    {"mbarrier.arrive", mbarrier_arrive, "daS", MBARRIERS "release expect_tx"},
    {"mbarrier.expect_tx", mbarrier_expect, "as", MBARRIERS "relaxed"},
    {"mbarrier.try_wait", mbarrier_wait, "dasS", MBARRIERS "acquire parity", POLL},
    {"mbarrier.test_wait", mbarrier_wait, "das", MBARRIERS "acquire parity", POLL},
    {"cp.async.mbarrier.arrive", arrive_after_copies, "a", MBARRIERS "noinc"},
    {"fence.proxy.async", proxy_fence, "", "shared::cta"},
    {"fence", nothing, "", "sc acq_rel release cta cluster gpu sys mbarrier_init"},
    {"griddepcontrol", nothing, "", "wait"},
    {"membar", nothing, "", "cta gl sys"},
    {"nanosleep", pass_time, "s", "u32"},
    {"trap", trap, "", ""},
    {"setmaxnreg", set_registers, "s", "inc dec sync aligned u32", WHOLE_WARP},
    {"shfl.sync", shuffle, "dssss", "up down bfly idx b32", MEMBERS},
    {"vote.sync", vote, "dss", "all any uni ballot pred b32", MEMBERS},
    {"match.any.sync", match, "dss", "b32 b64", MEMBERS},
    {"redux.sync", reduce, "dss", "add min max and or xor u32 s32 b32", MEMBERS},
    {"elect.sync", elect, "ds", "", MEMBERS},
    {"activemask", active_mask, "d", "b32"},
    {0},
};
