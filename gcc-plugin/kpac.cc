// SPDX-License-Identifier: MIT
//
// Chooses the functions that sign their return address. docs/gcc-plugin.md is its manual.
//
// It writes no signing itself. The back end reads one variable, which -mbranch-protection sets, as
// it makes a prologue. Setting that for each function leaves every optimisation as it is.
//
//   stamp    before any inlining: notes the file's options on each function, to outlast LTO
//   choose   before the variables are given stack slots: decides from them
//   apply    before the prologue is made: sets the variable
//   mark     at the end: says in the code that a function was left out, and writes the list

#define INCLUDE_STRING
#include "gcc-plugin.h"

#include "plugin-version.h"

#include "tree.h"

#include "memmodel.h"
#include "rtl.h"

#include "basic-block.h"
#include "context.h"
#include "diagnostic.h"
#include "emit-rtl.h"
#include "gimple.h"
#include "gimple-iterator.h"
#include "stringpool.h"
#include "attribs.h"
#include "tree-pass.h"

int plugin_is_GPL_compatible;

namespace {

#if GCCPLUGIN_VERSION_MAJOR >= 13
#define signing aarch_ra_sign_scope
const auto SIGN_NONE = AARCH_FUNCTION_NONE, SIGN_NON_LEAF = AARCH_FUNCTION_NON_LEAF,
	   SIGN_ALL = AARCH_FUNCTION_ALL;
#else
#define signing aarch64_ra_sign_scope
const auto SIGN_NONE = AARCH64_FUNCTION_NONE, SIGN_NON_LEAF = AARCH64_FUNCTION_NON_LEAF,
	   SIGN_ALL = AARCH64_FUNCTION_ALL;
#endif

// kpac-rewrite knows a function that ends in this as out of scope. It is never reached.
const char LEFT_OUT[] = "brk\t#0x9a0";
const char ATTRIBUTE[] = "pac_scope";
const char STAMP[] = "kpac options"; // With a space, which no source can spell.

// Each takes in the ones before it.
enum scope { NIL, CHAR, ARRAY, STRONG, ALL, NO_SCOPE };
const char *const SCOPES[] = { "nil", "char", "array", "strong", "all" };

struct {
	enum scope scope = ALL;
	bool leaf;
	const char *dump;
} options;

// The narrowest scope that takes a function in, and why.
struct need {
	enum scope scope;
	const char *reason;

	void raise(need other)
	{
		if (other.scope < scope)
			*this = other;
	}
};

// For the function that is being compiled.
struct {
	enum scope scope;
	need found;
	bool leaf, is_switched_off;
	int before;
	bool is_applied;
} choice;

scope scope_named(const char *name)
{
	for (int each = NIL; name && each < NO_SCOPE; each++)
		if (!strcmp(name, SCOPES[each]))
			return scope(each);
	return NO_SCOPE;
}

scope scope_in(tree arguments)
{
	tree name = TREE_VALUE(arguments);

	return scope_named(TREE_CODE(name) == STRING_CST ? TREE_STRING_POINTER(name) : nullptr);
}

// An attribute is about one frame, so its function keeps a frame of its own.
tree handle_attribute(tree *node, tree name, tree arguments, int, bool *is_dropped)
{
	tree earlier = lookup_attribute(ATTRIBUTE, DECL_ATTRIBUTES(*node));

	*is_dropped = true;
	if (TREE_CODE(*node) != FUNCTION_DECL) {
		error("%qE attribute applies only to functions", name);
	} else if (scope_in(arguments) == NO_SCOPE) {
		error("%qE takes one of %<nil%>, %<char%>, %<array%>, %<strong%> and %<all%>, as a "
		      "string", name);
	} else if (earlier && scope_in(TREE_VALUE(earlier)) != scope_in(arguments)) {
		error("%qE of %qD is given twice, and differs", name, *node);
	} else {
		*is_dropped = false;
		if (!lookup_attribute("always_inline", DECL_ATTRIBUTES(*node)))
			DECL_UNINLINABLE(*node) = 1;
	}
	return NULL_TREE;
}

const attribute_spec SPECIFICATION = {
	ATTRIBUTE, 1, 1, true, false, false, false, handle_attribute, nullptr
};

bool is_byte(tree type)
{
	return INTEGRAL_TYPE_P(type) && TREE_CODE(type) != BOOLEAN_TYPE &&
	       int_size_in_bytes(type) == 1;
}

need need_of_type(tree type)
{
	need found = { NO_SCOPE, nullptr };

	if (TREE_CODE(type) == ARRAY_TYPE) {
		HOST_WIDE_INT size = int_size_in_bytes(type);

		found = { ARRAY, "array" };
		if (is_byte(strip_array_types(type)) && (size < 0 || size >= param_ssp_buffer_size))
			found = { CHAR, "char-array" };
		found.raise(need_of_type(TREE_TYPE(type)));
	} else if (RECORD_OR_UNION_TYPE_P(type)) {
		for (tree field = TYPE_FIELDS(type); field; field = DECL_CHAIN(field))
			if (TREE_CODE(field) == FIELD_DECL)
				found.raise(need_of_type(TREE_TYPE(field)));
	}
	return found;
}

need need_of_variable(tree variable)
{
	need found = need_of_type(TREE_TYPE(variable));

	if (TREE_ADDRESSABLE(variable))
		found.raise({ STRONG, "address-taken" });
	return found;
}

// Inlining is over, so these are the variables of the real frame.
need need_of_function(function *function)
{
	need found = { ALL, "-" };
	unsigned int index;
	basic_block block;
	tree variable;

	if (function->calls_alloca)
		found = { CHAR, "alloca" };
	FOR_EACH_LOCAL_DECL(function, index, variable)
		if (VAR_P(variable) && !is_global_var(variable))
			found.raise(need_of_variable(variable));
	for (variable = DECL_ARGUMENTS(function->decl); variable; variable = DECL_CHAIN(variable))
		if (TREE_ADDRESSABLE(variable))
			found.raise(need_of_variable(variable));

	// A callee writes a large result through a pointer, perhaps into a slot with no name.
	FOR_EACH_BB_FN(block, function)
		for (auto at = gsi_start_bb(block); !gsi_end_p(at); gsi_next(&at))
			if (gcall *call = dyn_cast<gcall *>(gsi_stmt(at)))
				if (!gimple_call_internal_p(call) &&
				    aggregate_value_p(TREE_TYPE(gimple_call_fntype(call)),
						      gimple_call_fndecl(call)))
					found.raise({ STRONG, "returned-struct" });
	return found;
}

void stamp(function *function)
{
	tree &attributes = DECL_ATTRIBUTES(function->decl);
	tree number = build_int_cst(integer_type_node, 2 * options.scope + options.leaf);

	if (!lookup_attribute(STAMP, attributes))
		attributes = tree_cons(get_identifier(STAMP), build_tree_list(NULL_TREE, number),
				       attributes);
}

void choose(function *function)
{
	tree stamped = lookup_attribute(STAMP, DECL_ATTRIBUTES(function->decl));
	tree own = lookup_attribute(ATTRIBUTE, DECL_ATTRIBUTES(function->decl));

	choice.scope = options.scope;
	choice.leaf = options.leaf;
	if (stamped) {
		int number = tree_to_shwi(TREE_VALUE(TREE_VALUE(stamped)));

		choice.scope = scope(number / 2);
		choice.leaf = number % 2;
	}
	if (own)
		choice.scope = scope_in(TREE_VALUE(own));
	choice.found = need_of_function(function);
	// -mbranch-protection=none, for the file or the function, is there for a reason.
	choice.is_switched_off = signing == SIGN_NONE && !own;
}

void apply(function *)
{
	choice.before = signing;
	choice.is_applied = true;
	if (choice.is_switched_off || choice.found.scope > choice.scope)
		signing = SIGN_NONE;
	else if (choice.leaf)
		signing = SIGN_ALL;
	else if (signing == SIGN_NONE)
		signing = SIGN_NON_LEAF;
}

void restore(void *, void *)
{
	if (choice.is_applied)
		signing = decltype(signing)(choice.before);
	choice.is_applied = false;
}

std::string escaped(const char *name)
{
	std::string text;

	for (unsigned char byte; name && (byte = *name); name++) {
		char code[8];

		snprintf(code, sizeof(code), byte < ' ' || byte > '~' || byte == '\\' ? "\\x%02x" : "%c",
			 byte);
		text += code;
	}
	return text;
}

// One write for each line, since the compilers of a parallel build share the file.
void list(function *function, const char *decision)
{
	expanded_location place = expand_location(DECL_SOURCE_LOCATION(function->decl));
	const char *symbol = IDENTIFIER_POINTER(DECL_ASSEMBLER_NAME(function->decl));
	std::string line = escaped(place.file) + ":" + std::to_string(place.line) + "\t" +
			   escaped(symbol + (*symbol == '*')) + "\t" + SCOPES[choice.scope] + "\t" +
			   decision + "\t" + choice.found.reason + "\n";
	static int file = *options.dump ? open(options.dump, O_WRONLY | O_CREAT | O_APPEND, 0666) :
					  STDERR_FILENO;

	if (file < 0 || write(file, line.data(), line.size()) < 0)
		fatal_error(UNKNOWN_LOCATION, "kpac: cannot write %qs: %m; name another file with "
			    "%<-fplugin-arg-kpac-dump%>", options.dump);
}

void mark(function *function)
{
	bool saves_x30 = known_ge(function->machine->frame.reg_offset[LR_REGNUM], 0);
	bool is_left_out = signing == SIGN_NONE && !choice.is_switched_off;

	if (is_left_out && saves_x30) {
		auto word = [] { return gen_rtx_ASM_INPUT_loc(VOIDmode, LEFT_OUT, BUILTINS_LOCATION); };

		// A cold part is code of its own, which may be the one that saves x30.
		for (rtx_insn *at = get_insns(); at; at = NEXT_INSN(at))
			if (NOTE_P(at) && NOTE_KIND(at) == NOTE_INSN_SWITCH_TEXT_SECTIONS)
				emit_insn_before_noloc(word(), at, nullptr);
		emit_insn_after_noloc(word(), get_last_insn(), nullptr);
	}
	if (options.dump)
		list(function, !saves_x30 && signing != SIGN_ALL ? "leaf" :
			       choice.is_switched_off ? "off" : is_left_out ? "left-out" : "signed");
}

template <class Kind> class pass : public Kind {
	void (*const action)(function *);

public:
	pass(const pass_data &data, void (*action)(function *)) : Kind(data, g), action(action)
	{
	}

	unsigned int execute(function *function) override
	{
		action(function);
		return 0;
	}
};

template <class Kind>
void add_pass(const char *plugin, opt_pass_type type, const char *name, void (*action)(function *),
	      pass_positioning_ops where, const char *neighbour)
{
	pass_data data = { type, name, OPTGROUP_NONE, TV_NONE, 0, 0, 0, 0, 0 };
	register_pass_info info = { new pass<Kind>(data, action), neighbour, 1, where };

	register_callback(plugin, PLUGIN_PASS_MANAGER_SETUP, nullptr, &info);
}

void read_option(const char *plugin, const char *key, const char *value)
{
	if (!strcmp(key, "scope")) {
		options.scope = scope_named(value);
		if (options.scope == NO_SCOPE)
			error("%<-fplugin-arg-%s-scope%> takes one of %<nil%>, %<char%>, %<array%>, "
			      "%<strong%> and %<all%>", plugin);
	} else if (!strcmp(key, "leaf")) {
		options.leaf = !value || !strcmp(value, "y");
		if (!options.leaf && strcmp(value, "n"))
			error("%<-fplugin-arg-%s-leaf%> takes %<y%> or %<n%>", plugin);
	} else if (!strcmp(key, "dump")) {
		options.dump = value ? value : "";
	} else {
		error("%<-fplugin-arg-%s-%s%> is not known; there are %<scope%>, %<leaf%> and %<dump%>",
		      plugin, key);
	}
}

// An object for LTO then signs in every function, should the link be run without the plugin.
void switch_signing_on()
{
	const char *&chosen = aarch64_branch_protection_string;

	if (!chosen && signing == SIGN_NONE)
		chosen = "pac-ret";
	else if (chosen && !strcmp(chosen, "bti"))
		chosen = "pac-ret+bti";
}

// Conda moves a compiler after its build, and changes the paths in its headers alone.
std::string identity(const plugin_gcc_version &version)
{
	std::string text = std::string(version.basever) + version.datestamp + version.revision;

	for (const char *at = version.configuration_arguments; *at; at += *at == ' ') {
		std::string word(at, strcspn(at, " "));

		if (word.find('/') == word.npos)
			text += word;
		at += word.size();
	}
	return text;
}

} // namespace

int plugin_init(plugin_name_args *plugin, plugin_gcc_version *version)
{
	static plugin_info info = { "1", "scope=nil|char|array|strong|all, leaf[=y|n], dump[=FILE]" };
	const char *name = plugin->base_name;

	if (identity(*version) != identity(gcc_version)) {
		error("%qs was built for another GCC; run %<kpac-rewrite build gcc-plugin%> with "
		      "%<--compiler%>", plugin->full_name);
		return 1;
	}
	for (int i = 0; i < plugin->argc; i++)
		read_option(name, plugin->argv[i].key, plugin->argv[i].value);
	if (seen_error())
		return 1;
	switch_signing_on();

	register_callback(name, PLUGIN_INFO, nullptr, &info);
	register_callback(name, PLUGIN_ATTRIBUTES,
			  [](void *, void *) { register_attribute(&SPECIFICATION); }, nullptr);
	register_callback(name, PLUGIN_ALL_PASSES_END, restore, nullptr);
	add_pass<gimple_opt_pass>(name, GIMPLE_PASS, "*kpac_stamp", stamp, PASS_POS_INSERT_AFTER, "cfg");
	add_pass<gimple_opt_pass>(name, GIMPLE_PASS, "*kpac_choose", choose, PASS_POS_INSERT_AFTER,
				  "optimized");
	add_pass<rtl_opt_pass>(name, RTL_PASS, "*kpac_apply", apply, PASS_POS_INSERT_BEFORE,
			       "pro_and_epilogue");
	add_pass<rtl_opt_pass>(name, RTL_PASS, "*kpac_mark", mark, PASS_POS_INSERT_BEFORE, "shorten");
	return 0;
}
