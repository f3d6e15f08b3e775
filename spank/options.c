/* The --colo options: checked here, then handed to the job_submit module as COLO_<key>. */
#include <ctype.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "colo.h"

#define NUMBER "[0-9]{1,9}(\\.[0-9]{1,9})?"
#define LABEL "[[:alpha:]_][[:alnum:]_]*!?=(\"[^\",{}[:cntrl:]]*\"|[^\",{}~[:cntrl:]]*)"
#define MAX_VALUE 200

static bool above_zero(const char *text) { return strtod(text, NULL) > 0; }
static bool time_or_no(const char *text) { return *text == 'n' || above_zero(text); }
static bool percentage(const char *text) { return strtod(text, NULL) <= 100; }
static bool thread_share(const char *text) { return above_zero(text) && percentage(text); }
static bool at_least_one(const char *text) { return strtod(text, NULL) >= 1; }
static bool port_number(const char *text) { return *text == 'a' || (atoi(text) > 0 && atoi(text) <= 65535); }

static bool whole_mib(const char *text)
{
	char *unit;
	double amount = strtod(text, &unit);

	return amount * (toupper(*unit) == 'M' ? 1 : toupper(*unit) == 'G' ? 1 << 10 : 1 << 20) >= 1;
}

static bool objective(const char *text)
{
	const char *rank = strchr(text, 'p');

	if (rank && !(above_zero(rank + 1) && strtod(rank + 1, NULL) < 100))
		return false;
	return above_zero(strchr(text, ':') + 1);
}

enum { ROLE, MEM, UTIL, THREADS, SLOWDOWN, SLO, METRICS, PROFILE, MPS, LEASE, NAME, PRELOAD, SWAP, COUNT };

static struct option_rule {
	char *name, *key, *argument, *help;
	const char *pattern; /* slurm/request.py reads the same forms */
	bool (*in_range)(const char *text);
	const char *form;
	char value[MAX_VALUE + 1];
} rules[COUNT] = {
	[ROLE] = { "colo", "role", "train|infer|no", "[colo] Share a GPU with jobs that fit beside this one.",
		   "^(train|infer|no)$", NULL, "--colo, --colo=train or --colo=infer, or --colo=no not to share", "" },
	[MEM] = { "colo-mem", "mem", "SIZE", "[colo] GPU memory to reserve, and its hard limit.",
		  "^" NUMBER "[MGTmgt]([Ii]?[Bb])?$", whole_mib,
		  "a size with M, G or T, such as --colo-mem=12G", "" },
	[UTIL] = { "colo-util", "util", "PERCENT", "[colo] Mean GPU utilization of the job alone.",
		   "^" NUMBER "%?$", percentage, "a percentage from 0 to 100, such as --colo-util=30", "" },
	[THREADS] = { "colo-threads", "threads", "PERCENT", "[colo] Cap on the job's share of MPS threads.",
		      "^[0-9]{1,3}%?$", thread_share,
		      "a whole percentage from 1 to 100, such as --colo-threads=50", "" },
	[SLOWDOWN] = { "colo-slowdown", "slowdown", "FACTOR", "[colo] Slowdown that the job accepts for sharing.",
		       "^" NUMBER "$", at_least_one, "a factor of 1 or more, such as --colo-slowdown=1.25", "" },
	[SLO] = { "colo-slo", "slo", "STAT:TIME", "[colo] Latency to hold by pausing training, such as p99:200ms.",
		  "^(ttft-|itl-)?(mean|p" NUMBER "):" NUMBER "(ms|s)$", objective,
		  "a statistic and a time, such as --colo-slo=p99:200ms, mean:1.5s, ttft-p95:500ms or itl-p99:50ms", "" },
	[METRICS] = { "colo-metrics", "metrics", "PORT[/path]", "[colo] Where the job serves Prometheus metrics.",
		      "^([0-9]{1,5}|auto)(/[[:alnum:]._~/-]*)?(#[[:alpha:]_:][[:alnum:]_:]*)?"
		      "(#?[{]" LABEL "(, ?" LABEL ")*[}])?$", port_number,
		      "PORT[/path][#metric][{label=value}], such as --colo-metrics=8000, or auto/metrics for COLO_PORT", "" },
	[PROFILE] = { "colo-profile", "profile", "NAME", "[colo] Name under which the job's history is kept.",
		      "^[^[:cntrl:]]+$", NULL, "a name of 1 to 200 printable bytes, such as --colo-profile=resnet50", "" },
	[MPS] = { "colo-mps", "mps", "yes|no|shared", "[colo] With no, share without MPS. With shared, run at once with your other such jobs, and share their faults.",
		  "^(yes|no|shared)$", NULL, "--colo-mps=yes, no or shared", "" },
	[NAME] = { "colo-name", "name", "NAME", "[colo] The service's name, by which `colo endpoint` finds it.",
		   "^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$", NULL,
		   "up to 63 letters, digits, dots, dashes and underscores, such as --colo-name=chat", "" },
	[LEASE] = { "colo-lease", "lease", "TIME", "[colo] After this long, the job may be requeued on its --signal.",
		    "^[0-9]{1,6}[smh]$", above_zero, "a time with s, m or h, such as --colo-lease=30m", "" },
	[PRELOAD] = { "colo-preload", "preload", "yes|no", "[colo] With no, run without the site's preloaded library.",
		      "^(yes|no)$", NULL, "--colo-preload=no or --colo-preload=yes", "" },
	[SWAP] = { "colo-swap", "swap", "TIME|no", "[colo] After this long without GPU work, the job's memory may be swapped out.",
		   "^([0-9]{1,6}[smh]|no)$", time_or_no, "a time with s, m or h, such as --colo-swap=10m, or no", "" },
};

static bool given(int option) { return rules[option].value[0]; }

static bool declined(void) { return strcmp(rules[ROLE].value, "no") == 0; }

bool options_colo(void) { return given(ROLE) && !declined(); }

static bool accepts(const struct option_rule *rule, const char *text)
{
	regex_t pattern;
	bool matches;

	if (strlen(text) > MAX_VALUE || regcomp(&pattern, rule->pattern, REG_EXTENDED | REG_NOSUB))
		return false;
	matches = regexec(&pattern, text, 0, NULL, 0) == 0;
	regfree(&pattern);
	return matches && (!rule->in_range || rule->in_range(text));
}

static int take(int option, const char *text, int remote)
{
	struct option_rule *rule = &rules[option];
	/* Slurm hands a bare --colo on as nothing, as "" or as "(null)". */
	bool bare = option == ROLE && (!text || !*text || strcmp(text, "(null)") == 0);

	snprintf(rule->value, sizeof(rule->value), "%s", bare ? "auto" : text);
	if (bare || remote || accepts(rule, text))
		return 0;
	for (char *c = rule->value; *c; c++)
		if (iscntrl((unsigned char)*c))
			*c = '?';
	slurm_error("colo: --%s=%s is not accepted; write %s", rule->name, rule->value, rule->form);
	return -1;
}

/* Slurm passes options down in the environment, which would make a job's own jobs --colo too. */
void options_forget_inherited(void)
{
	static const char prefix[] = "SLURM_SPANK_";
	char name[96];

	for (int i = 0; i < COUNT; i++) {
		snprintf(name, sizeof(name), "%s_SLURM_SPANK_OPTION_colo_colo%s%s", prefix,
			 i == ROLE ? "" : "_", i == ROLE ? "" : rules[i].key);
		unsetenv(name);
		unsetenv(name + strlen(prefix));
	}
}

int options_register(spank_t spank)
{
	for (int i = 0; i < COUNT; i++) {
		struct spank_option option = {
			rules[i].name, rules[i].argument, rules[i].help, i == ROLE ? 2 : 1, i, take,
		};

		if (spank_option_register(spank, &option) != ESPANK_SUCCESS)
			slurm_error("colo: cannot register --%s", option.name);
	}
	return 0;
}

/* The first way in which the options contradict each other, or NULL. */
static const char *contradiction(void)
{
	bool infer = strcmp(rules[ROLE].value, "infer") == 0;

	if (given(SLO) && !infer)
		return "--colo-slo is for inference; write --colo=infer, or drop --colo-slo";
	if (given(NAME) && !infer)
		return "--colo-name is for inference; write --colo=infer, or drop --colo-name";
	if (given(METRICS) && !given(SLO))
		return "--colo-metrics serves an SLO; add one, such as --colo-slo=p99:200ms";
	if (infer && !given(MEM))
		return "an inference job must state its GPU memory, since servers take all they see; "
		       "add a size, such as --colo-mem=20G";
	return NULL;
}

int options_submit(spank_t spank)
{
	char name[32];

	if (strcmp(rules[ROLE].value, "auto") == 0)
		strcpy(rules[ROLE].value, given(SLO) || given(NAME) ? "infer" : "train");
	if (declined()) /* it overrides the site's default, and a script's other --colo options */
		spank_job_control_unsetenv(spank, "COLO_default");
	for (int i = 0; i < COUNT; i++) {
		snprintf(name, sizeof(name), "COLO_%s", rules[i].key);
		if (!given(i) || declined()) {
			spank_job_control_unsetenv(spank, name); /* srun inherits a calling job's */
			continue;
		}
		if (!options_colo()) {
			slurm_error("colo: --%s has no effect without --colo; add --colo", rules[i].name);
			return -1;
		}
		if (spank_job_control_setenv(spank, name, rules[i].value, 1) != ESPANK_SUCCESS) {
			slurm_error("colo: cannot pass --%s on; tell your admin", rules[i].name);
			return -1;
		}
	}
	if (!declined() && contradiction()) {
		slurm_error("colo: %s", contradiction());
		return -1;
	}
	return 0;
}
