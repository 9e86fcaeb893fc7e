/* Which machines tccl serves, and what it says of the others. */
#include "tests/core/cuda/job.h"

static void check_hardware(const member *self, const char *hardware, int sms) {
  tccl_tuning_state state;
  CHECK(tccl_group_tuning(self->group, own_device, &state));
  CHECK_THAT(!strcmp(state.hardware, hardware), "the hardware is \"%s\"", state.hardware);
  CHECK_EQUAL(state.sms, sms);
}

typedef struct expected_hardware {
  const char *name;
  int sms;
} expected_hardware;

static void be_served(member *self) {
  const expected_hardware *expected = own_job->context;
  buffer whole = allocate(2 * MIB);
  buffer pieces = allocate_pieces(2, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  CHECK_OK(trade_words(self, self->rank ^ 1, whole));
  share(self, whole);
  share(self, pieces);
  check_hardware(self, expected->name, expected->sms);
  release(whole);
  release(pieces);
}

static void expect_served(job plan, const char *hardware, int sms) {
  plan.body = be_served;
  plan.options = "path=direct";
  plan.context = &(expected_hardware){hardware, sms};
  run_job(plan);
}

static void be_handed_on(member *self) {
  const char *reason = own_job->context;
  CHECK_ERROR(tccl_group_open(self->group, own_device, NULL), TCCL_HANDED_ON, reason);
  CHECK_OK(tccl_host_barrier(self->group, NULL, NULL));
}

static void expect_handed_on(job plan, const char *reason) {
  plan.body = be_handed_on;
  plan.context = reason;
  run_job(plan);
}

TEST(eight_gpus_on_an_nvswitch_are_served) {
  expect_served((job){NVSWITCH(8), 8}, mock_h100.name, 132);
}

TEST(blackwell_is_served_with_its_own_sms) {
  expect_served((job){{8, &mock_b200, .nvlink_span = 8}, 2}, mock_b200.name, 148);
}

static void count_lanes(member *self) {
  buffer memory = allocate(2 * MIB);
  CHECK_OK(trade_words(self, self->rank ^ 1, memory));
  CHECK_EQUAL(mock_channel_lanes, *(const unsigned *)own_job->context);
  release(memory);
}

TEST(messages_take_the_budget_as_far_as_a_wait_for_every_peer_leaves_room) {
  run_job((job){NVSWITCH(8), 2, count_lanes, .context = &(unsigned){16}});
  run_job((job){NVSWITCH(8), 4, count_lanes, "max_ctas=64", .context = &(unsigned){132 / 4}});
  run_job((job){NVSWITCH(1), 4, count_lanes, .place = share_the_first, .context = &(unsigned){8}});
}

static int see_one(unsigned rank, mock_view *view) {
  view->visible = (const char *[]){"5", "0", "7", "2"}[rank];
  return 0;
}

TEST(ranks_that_each_see_one_gpu_are_served) {
  expect_served((job){NVSWITCH(8), 4, .place = see_one}, mock_h100.name, 132);
}

/* GPUs 2 and 3, under indices that would be of different pairs. */
static int see_all_in_other_orders(unsigned rank, mock_view *view) {
  view->visible = rank ? "1023" : "2031";
  return rank ? 3 : 0;
}

/* GPUs 0 and 2, under indices that would be of one pair. */
static int see_strangers_as_a_pair(unsigned rank, mock_view *view) {
  view->visible = "0213";
  return (int)rank;
}

#define BRIDGES {4, &mock_h100_pcie, .nvlink_span = 2}

TEST(gpus_are_told_apart_whatever_their_order) {
  expect_served((job){BRIDGES, 2, .place = see_all_in_other_orders}, mock_h100_pcie.name, 114);
  expect_handed_on((job){BRIDGES, 2, .place = see_strangers_as_a_pair}, "no NVLink");
}

static void message_within_pairs(member *self) {
  buffer memory = allocate(MIB);
  for (unsigned round = 0; round < 2; round++) {
    CHECK_OK(trade_words(self, self->rank ^ 1, memory));
    CHECK_ERROR(trade_words(self, self->rank ^ 2, memory), TCCL_HANDED_ON, "no NVLink");
    CHECK_ERROR(reduce(self, memory, SMALL), TCCL_HANDED_ON, "GPUs of ranks 0 and 2");
    meet(self);
  }
  release(memory);
}

TEST(bridged_pairs_keep_their_messages_and_hand_collectives_on) {
  run_job((job){BRIDGES, 4, message_within_pairs});
}

TEST(pcie_alone_is_handed_on) {
  expect_handed_on((job){{2, &mock_h100_pcie}, 2}, "no NVLink between the GPUs of ranks 0 and 1");
}

static void be_refused(member *self) {
  CHECK_ERROR(tccl_group_open(self->group, own_device, NULL), TCCL_FAILED, "fallback=error");
  CHECK_CONTAINS(tccl_last_error(), "no NVLink");
}

TEST(pcie_alone_is_an_error_where_nothing_may_take_over) {
  run_job((job){{2, &mock_h100_pcie}, 2, be_refused, "fallback=error"});
}

TEST(one_gpu_that_cannot_run_the_kernels_hands_all_ranks_on) {
  expect_handed_on((job){{3, &mock_h100, &mock_a100, 8}, 3}, "rank 2 (compute capability 8.0)");
  expect_handed_on((job){{2, &mock_h100, &mock_rtx_pro_6000}, 2}, "rank 1 (compute capability 12");
}

TEST(mixed_gpus_are_served_only_where_nvlink_joins_them) {
  expect_served((job){{2, &mock_h100, &mock_h200, 8}, 2}, "mixed GPUs", 132);
  expect_handed_on((job){{2, &mock_h100, &mock_b200, 8}, 2}, "no NVLink");
}

TEST(mig_instances_are_separate_gpus_without_links) {
  mock_machine machine = {2, &mock_h100_mig, .mig_instances = 2};
  expect_handed_on((job){machine, 2}, "NVML does not list the GPU of rank 0");
  expect_served((job){machine, 2, .place = share_the_first},
                "NVIDIA H100 MIG 3g.40gb, ranks share a GPU", 30);
}

static int take_half_of_the_first(unsigned rank, mock_view *view) {
  view->mps_percentage = 50;
  return share_the_first(rank, view);
}

TEST(ranks_on_one_gpu_divide_its_sms_with_or_without_mps) {
  const char *hardware = "NVIDIA H100 80GB HBM3, ranks share a GPU";
  expect_served((job){NVSWITCH(1), 2, .place = share_the_first}, hardware, 66);
  expect_served((job){NVSWITCH(1), 2, .place = take_half_of_the_first}, hardware, 66);
}

TEST(without_nvml_only_ranks_on_one_gpu_are_served) {
  mock_machine machine = {2, &mock_h200, .nvlink_span = 8, .without_nvml = true};
  expect_handed_on((job){machine, 2}, "rank 0 cannot load NVML (libnvidia-ml.so.1)");
  expect_served((job){machine, 2, .place = share_the_first}, "NVIDIA H200, ranks share a GPU", 66);
}

static int be_confined_to_one(unsigned rank, mock_view *view) {
  view->denied_gpus = ~(1U << rank);
  return 0;
}

static int be_confined_to_the_last_two(unsigned rank, mock_view *view) {
  view->denied_gpus = 0x3f;
  return (int)rank;
}

TEST(ranks_in_containers_are_served_if_they_may_open_each_others_gpus) {
  expect_handed_on((job){NVSWITCH(8), 2, .place = be_confined_to_one}, "no NVLink");
  expect_served((job){NVSWITCH(8), 2, .place = be_confined_to_the_last_two}, mock_h100.name, 132);
}

static void compare_rates(member *self) {
  const tccl_gpu_rates *expected = own_job->context;
  tccl_tuning_state state;
  CHECK_OK(tccl_group_open(self->group, own_device, NULL));
  CHECK(tccl_group_tuning(self->group, own_device, &state));
  CHECK_EQUAL(state.rates.capability, expected->capability);
  CHECK_EQUAL(state.rates.sm_mhz, expected->sm_mhz);
  CHECK_EQUAL(state.rates.memory_gb_s, expected->memory_gb_s);
  CHECK_EQUAL(state.rates.nvlinks, expected->nvlinks);
}

static void expect_rates(mock_machine machine, tccl_gpu_rates rates) {
  run_job((job){machine, 2, compare_rates, .context = &rates});
}

TEST(all_ranks_get_the_lowest_rates_of_their_gpus) {
  expect_rates((mock_machine){2, &mock_b200, .nvlink_span = 8},
               (tccl_gpu_rates){100, 1965, 7672, 18});
  expect_rates((mock_machine)BRIDGES, (tccl_gpu_rates){90, 1755, 2039, 12});
  expect_rates((mock_machine){2, &mock_h200, &mock_h100, 8}, (tccl_gpu_rates){90, 1980, 3352, 18});
}
