/*
 * `host COMMAND [LIBRARY]...` loads libraries in the ways that libkpac must follow. Each is built
 * from this file too, and overwrites its return address when asked.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static void hijacked(void)
{
	_exit(66);
}

__attribute__((noipa)) static void overwrite(void **frame, int attacks)
{
	if (attacks)
		frame[1] = hijacked;
}

__attribute__((noipa)) int NAME(int attacks)
{
	overwrite(__builtin_frame_address(0), attacks);
	return 0;
}

#ifdef LIBRARY
static void *idle(void *unused)
{
	pause();
	return NULL;
}

__attribute__((constructor)) static void construct(void)
{
	pthread_t thread;

#ifdef STARTS_A_THREAD
	pthread_create(&thread, NULL, idle, NULL);
#else
	NAME(getenv("ATTACK_AT_LOAD") != NULL);
#endif
}
#else
#define PR_SET_MDWE 65

int in_library(int attacks);

static int call(void *library, int attacks)
{
	return ((int (*)(int))dlsym(library, "in_plugin"))(attacks);
}

static int count_mappings(const char *permissions)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[1024];
	int count = 0;

	while (fgets(line, sizeof(line), maps))
		count += strstr(line, permissions) != NULL;
	fclose(maps);
	return count;
}

static void *load_again_and_again(void *name)
{
	for (int round = 0; round < 20; round++) {
		void *library = dlopen(name, RTLD_NOW);

		call(library, 0);
		dlclose(library);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	const char *command = argv[1];

#define IS(name) !strcmp(command, name)
	setvbuf(stdout, NULL, _IONBF, 0);
	if (IS("program"))
		NAME(1);
	if (IS("library"))
		in_library(1);
	if (IS("plugin"))
		call(dlopen(argv[2], RTLD_NOW), 1);
	if (IS("constructor") && !setenv("ATTACK_AT_LOAD", "", 1))
		dlopen(argv[2], RTLD_NOW);
#ifdef LM_ID_NEWLM
	if (IS("namespace"))
		call(dlmopen(LM_ID_NEWLM, argv[2], RTLD_NOW), 1);
#endif
	if (IS("reloaded")) {
		int before = count_mappings(" r-xp ");
		pthread_t threads[2];

		for (int i = 0; i < 2; i++)
			pthread_create(&threads[i], NULL, load_again_and_again, argv[2 + i]);
		for (int i = 0; i < 2; i++)
			pthread_join(threads[i], NULL);
		printf("%d left\n", count_mappings(" r-xp ") - before);
		call(dlopen(argv[2], RTLD_NOW), 1);
	}
	if (IS("calm"))
		printf("%d writable\n", NAME(0) + in_library(0) + call(dlopen(argv[2], RTLD_NOW), 0) +
					count_mappings(" rwx"));
	if (IS("late") && dlopen(argv[2], RTLD_NOW))
		NAME(1);
	/* As MemoryDenyWriteExecute does: from now on, or for another program. */
	if (IS("denied") && !prctl(PR_SET_MDWE, 1, 0, 0, 0))
		printf("%d\n", call(dlopen(argv[2], RTLD_NOW), 0) + NAME(0)), NAME(1);
	if (IS("deny") && !prctl(PR_SET_MDWE, 1, 0, 0, 0))
		execvp(argv[2], argv + 2);
	return 0;
}
#endif
