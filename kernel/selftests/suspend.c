// SPDX-License-Identifier: GPL-2.0-only
/* Suspend or hibernate the machine under a busy program. */
#include "client.h"

#define ALARM	"/sys/class/rtc/rtc0/wakealarm"
#define WAKEUPS	"/sys/power/wakeup_count"

static volatile bool stop;

static void *keep_asking(void *unused)
{
	u64 signed_pointer = svc_sign(POINTER, MODIFIER);

	while (!stop)
		CHECK(rcsc_auth(cached_sign(POINTER, MODIFIER), MODIFIER) == POINTER &&
		      rcsc_sign(POINTER, MODIFIER) == signed_pointer);
	check_served();
	return unused;
}

/*
 * On a slow machine the alarm can go off before the suspend is complete, and nothing would end
 * that. With the count of wake-ups written back, the kernel gives up instead.
 */
static bool suspend_for(int seconds)
{
	char count[32], alarm[16];

	sprintf(count, "%lu", read_number(WAKEUPS));
	sprintf(alarm, "+%d", seconds);
	CHECK(write_text(ALARM, "0") && write_text(ALARM, alarm));
	return write_text(WAKEUPS, count) && write_text("/sys/power/state", "mem");
}

static void suspend(void)
{
	for (int seconds = 4; !suspend_for(seconds); seconds *= 2)
		CHECK(seconds < 100);
}

/* This writes an image of memory, and at once resumes from it. */
static void hibernate(void)
{
	CHECK(write_text("/sys/power/resume", getenv("KPAC_TEST_SWAP")));
	CHECK(write_text("/sys/power/disk", "test_resume") && write_text("/sys/power/state", "disk"));
	CHECK(kernel_logged("hibernation exit"));
}

static void check_requests_survive(void (*sleep)(void))
{
	u64 signed_pointer = svc_sign(POINTER, MODIFIER);
	struct header *table;
	pthread_t thread;

	need_service_core();
	open_mailbox();
	table = warm_table();
	CHECK(!pthread_create(&thread, NULL, keep_asking, NULL));
	check_served();

	sleep();

	/* Hibernation first frees what memory it can. */
	CHECK(header() == table || sleep == hibernate);
	CHECK(cached_sign(POINTER, MODIFIER) == signed_pointer);
	check_served();
	stop = true;
	pthread_join(thread, NULL);
}

TEST(requests_survive_suspend)
{
	need_disruption();
	if (access(ALARM, W_OK) || !strstr(read_text("/sys/power/state") ?: "", "mem"))
		skip("needs suspend and a clock with an alarm");
	check_requests_survive(suspend);
}

TEST(requests_survive_hibernation)
{
	need_disruption();
	if (!strstr(read_text("/sys/power/state") ?: "", "disk"))
		skip("needs hibernation");
	need_swap();
	check_requests_survive(hibernate);
}
