/* SPDX-License-Identifier: GPL-2.0-only */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM kpac

#if !defined(_TRACE_KPAC_H) || defined(TRACE_HEADER_MULTI_READ)
#define _TRACE_KPAC_H

#include <linux/tracepoint.h>

TRACE_EVENT(kpac_auth_failure,

	TP_PROTO(u64 pc, u64 pointer, u64 modifier, const char *site),

	TP_ARGS(pc, pointer, modifier, site),

	TP_STRUCT__entry(
		__field(u64, pc)
		__field(u64, pointer)
		__field(u64, modifier)
		__dynamic_array(char, site, strlen(site) + 1)
	),

	TP_fast_assign(
		__entry->pc = pc;
		__entry->pointer = pointer;
		__entry->modifier = modifier;
		memcpy(__get_str(site), site, strlen(site) + 1);
	),

	TP_printk("pc=%llx pointer=%016llx modifier=%llx site=%s",
		  __entry->pc, __entry->pointer, __entry->modifier, __get_str(site))
);

#ifdef CONFIG_KPAC_SYSCALLS
TRACE_EVENT(kpac_syscall_violation,

	TP_PROTO(u64 pc, u64 x8, const char *cause, const char *site),

	TP_ARGS(pc, x8, cause, site),

	TP_STRUCT__entry(
		__field(u64, pc)
		__field(u64, x8)
		__dynamic_array(char, cause, strlen(cause) + 1)
		__dynamic_array(char, site, strlen(site) + 1)
	),

	TP_fast_assign(
		__entry->pc = pc;
		__entry->x8 = x8;
		memcpy(__get_str(cause), cause, strlen(cause) + 1);
		memcpy(__get_str(site), site, strlen(site) + 1);
	),

	TP_printk("pc=%llx x8=%llx cause=\"%s\" site=%s",
		  __entry->pc, __entry->x8, __get_str(cause), __get_str(site))
);
#endif

#endif /* _TRACE_KPAC_H */

#include <trace/define_trace.h>
