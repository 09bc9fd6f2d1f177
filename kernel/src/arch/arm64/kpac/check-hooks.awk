# SPDX-License-Identifier: GPL-2.0-only
#
# Hold the tree in the current directory to the rules in hooks.txt.
#
# A file is read as Linux's style lays it out: a function's body runs from a
# "{" to a "}" in the first column. Comments are dropped, and all white space
# becomes one space, so a pattern can ask for statements in a certain order.

function complain(text)
{
	print "kpac: error: " text | "cat >&2"
	failed = 1
}

function ordinal(version,	part)
{
	split(version, part, ".")
	return part[1] * 1000 + part[2]
}

# Is this tree among "all", "<6.10", ">=6.10" or "6.1,6.6"?
function applies(versions)
{
	if (versions ~ /^</)
		return ordinal(linux) < ordinal(substr(versions, 2))
	if (versions ~ /^>=/)
		return ordinal(linux) >= ordinal(substr(versions, 3))
	return versions == "all" || index("," versions ",", "," linux ",")
}

function uncomment(line,	at, code)
{
	for (code = ""; (at = index(line, in_comment ? "*/" : "/*")); in_comment = !in_comment) {
		if (!in_comment)
			code = code substr(line, 1, at - 1)
		line = substr(line, at + 2)
	}
	if (!in_comment)
		code = code line
	sub(/\/\/.*/, "", code)
	return code
}

# Fills name[1..count] and body[1..count]. Number 1, "-", is all outside functions.
function load(path,	line, at, candidate, status)
{
	count = at = 1
	name[1] = "-"
	body[1] = " "
	in_comment = 0
	while ((status = (getline line < path)) > 0) {
		line = uncomment(line)
		if (line ~ /^[{]/) {
			name[at = ++count] = candidate
			body[at] = " "
		} else if (at == 1 && line ~ /^[A-Za-z_]/ && match(line, /[A-Za-z0-9_]+[(]/)) {
			candidate = substr(line, RSTART, RLENGTH - 1)
			if (candidate ~ /^SYSCALL_DEFINE/ && match(line, /[(][a-z0-9_]+/))
				candidate = "sys_" substr(line, RSTART + 1, RLENGTH - 1)
		}
		ends = line ~ /^[}]/
		gsub(/[ \t]+/, " ", line)
		gsub(/^ | $/, "", line)
		if (line != "")
			body[at] = body[at] line " "
		if (ends)
			at = 1
	}
	close(path)
	if (status < 0)
		complain("cannot read " path)
}

# Patterns are plain text, but for "..." (anything) and " OR ".
function holds(code, pattern,	choices, pieces, i, j, n, rest, at)
{
	for (i = split(pattern, choices, " OR "); i; i--) {
		n = split(choices[i], pieces, / ?[.][.][.] ?/)
		rest = code
		for (j = 1; j <= n && (at = index(rest, " " pieces[j])); j++)
			rest = substr(rest, at + 1 + length(pieces[j]))
		if (j > n)
			return 1
	}
	return 0
}

function check(where, pattern,	i, found)
{
	for (i = 1; i <= count; i++) {
		if (where !~ /[(]$/) {
			found += name[i] == where && holds(body[i], pattern)
		} else if (i > 1 && holds(body[i], where)) {
			found++
			if (!holds(body[i], pattern))
				complain(file ": " name[i] "() calls " where "), but lacks: " pattern)
		}
	}
	if (!found)
		complain(file ": " (where == "-" ? "the file" : where ~ /[(]$/ ? "no function calls " where "), so it" : where "()") " lacks: " pattern)
}

BEGIN {
	while ((getline < "Makefile") > 0 && linux == "") {
		if ($1 == "VERSION")
			major = $3
		if ($1 == "PATCHLEVEL")
			linux = major "." $3
	}
}

/^#/ || !NF { next }

$1 == "linux" {
	if (!applies($2)) {
		complain("KPAC has been ported to Linux " $2 ", and this is " linux)
		exit
	}
	next
}

/^[^\t]/ {
	load(file = $1)
	next
}

applies($1) {
	where = $2
	$1 = $2 = ""
	check(where, substr($0, 3))
}

END {
	if (failed)
		complain("this kernel would be unsafe; see " FILENAME)
	exit failed
}
