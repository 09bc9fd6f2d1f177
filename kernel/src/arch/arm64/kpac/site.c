// SPDX-License-Identifier: GPL-2.0-only
/*
 * An address in the current process, in terms that outlive the process:
 *
 *   /usr/lib/libz.so.1+0x5e10 build-id 7f3a...
 *
 * A mapping gives only an offset in its file. Symbols and line tables go by the
 * ELF virtual address, which differs by another amount in each segment, so the
 * program headers have to be read. They come from the file, since they need not
 * be mapped. The file is the user's, and may hold anything or be changing: each
 * field is read once, and the number of reads is bounded.
 *
 * The failing task's signal is not delivered until this returns, and a file system
 * such as FUSE or NFS may never answer. So only the page cache is read, and the
 * wait for mmap_lock, which such a file system can hold up too, is short.
 */
#include <linux/ctype.h>
#include <linux/dcache.h>
#include <linux/elf.h>
#include <linux/fs.h>
#include <linux/mm.h>
#include <linux/pagemap.h>
#include <linux/slab.h>

#include "compat.h"
#include "kpac.h"

#define MAX_READS	256
#define LOCK_PATIENCE	(HZ / 10)
#define MAX_BUILD_ID	64	/* bytes; the most that %*phN prints */
#define MAX_SHOWN_PATH	512	/* with the rest, it fits one line of the log */
#define ESCAPE_SIZE	4	/* \ooo */
#define DELETED		" (deleted)"

#define NOTE_GNU_BUILD_ID	3

struct site {
	char text[MAX_SHOWN_PATH + 2 * MAX_BUILD_ID + 64];	/* first, for kfree() */
	int length;

	struct file *file;
	u64 offset;
	int reads_left;

	bool has_address;
	u64 address;
	u8 build_id[MAX_BUILD_ID];
	int build_id_size;

	char path[PATH_MAX];
};

/* Not a device, nor secret memory. __kernel_read() can read these without a warning. */
bool kpac_is_plain_file(const struct file *file)
{
	return S_ISREG(file_inode(file)->i_mode) && (file->f_mode & FMODE_READ) &&
	       file->f_op->read_iter && !file->f_op->read;
}

static bool may_read(const struct vm_area_struct *vma)
{
	return (vma->vm_flags & (VM_MAYEXEC | VM_IO | VM_PFNMAP | VM_HUGETLB)) == VM_MAYEXEC &&
	       kpac_is_plain_file(vma->vm_file);
}

/* Returns how much of it lies in one cached folio. */
static size_t read_cached(struct address_space *mapping, u64 offset, void *to, size_t size)
{
	struct folio *folio = filemap_get_folio(mapping, offset >> PAGE_SHIFT);
	size_t start;

	if (IS_ERR_OR_NULL(folio))
		return 0;

	start = offset_in_folio(folio, offset);
	size = folio_test_uptodate(folio) ? min(size, folio_size(folio) - start) : 0;
	memcpy(to, folio_address(folio) + start, size);
	folio_put(folio);
	return size;
}

static bool read_at(struct site *site, u64 offset, void *to, size_t size)
{
	u64 file_size = i_size_read(file_inode(site->file));

	if (!site->reads_left || offset > file_size || size > file_size - offset)
		return false;

	site->reads_left--;
	for (size_t got, done = 0; done < size; done += got) {
		got = read_cached(site->file->f_mapping, offset + done, to + done, size - done);
		if (!got)
			return false;
	}
	return true;
}

static void find_build_id(struct site *site, const Elf64_Phdr *segment)
{
	u64 align = segment->p_align == 8 ? 8 : 4;
	struct {
		Elf64_Nhdr header;
		char name[4];
	} note;

	for (u64 at = 0; at + sizeof(note) <= segment->p_filesz; ) {
		u64 size;

		if (!read_at(site, segment->p_offset + at, &note, sizeof(note)))
			return;

		size = note.header.n_descsz;
		at = ALIGN(at + sizeof(note.header) + note.header.n_namesz, align);
		if (note.header.n_type == NOTE_GNU_BUILD_ID && note.header.n_namesz == 4 &&
		    !memcmp(note.name, "GNU", 4)) {
			if (size <= MAX_BUILD_ID && at + size <= segment->p_filesz &&
			    read_at(site, segment->p_offset + at, site->build_id, size))
				site->build_id_size = size;
			return;
		}
		at = ALIGN(at + size, align);
	}
}

static void read_elf(struct site *site)
{
	Elf64_Phdr segment;
	Elf64_Ehdr elf;

	if (!read_at(site, 0, &elf, sizeof(elf)) || memcmp(elf.e_ident, ELFMAG, SELFMAG) ||
	    elf.e_ident[EI_CLASS] != ELFCLASS64 || elf.e_phentsize != sizeof(segment))
		return;

	for (int i = 0; i < elf.e_phnum; i++) {
		if (!read_at(site, elf.e_phoff + i * sizeof(segment), &segment, sizeof(segment)))
			return;

		if (segment.p_type == PT_NOTE && !site->build_id_size)
			find_build_id(site, &segment);

		/* Should two segments load the byte, the one that can be run is meant. */
		if (segment.p_type == PT_LOAD && site->offset >= segment.p_offset &&
		    site->offset - segment.p_offset < segment.p_filesz &&
		    (!site->has_address || (segment.p_flags & PF_X))) {
			site->address = segment.p_vaddr + site->offset - segment.p_offset;
			site->has_address = true;
		}
	}
}

static __printf(2, 3) void append(struct site *site, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	site->length += vscnprintf(site->text + site->length, sizeof(site->text) - site->length,
				   format, arguments);
	va_end(arguments);
}

static bool is_plain(u8 c)
{
	return isascii(c) && isgraph(c) && c != '\\';
}

/* One word of ASCII, with octal escapes as in /proc/mounts. A long path loses its start. */
static void append_path(struct site *site, const u8 *path, size_t size)
{
	size_t start = size, shown = 0;

	while (start && shown + ESCAPE_SIZE <= MAX_SHOWN_PATH)
		shown += is_plain(path[--start]) ? 1 : ESCAPE_SIZE;
	if (start)
		append(site, "...");
	for (; start < size; start++)
		append(site, is_plain(path[start]) ? "%c" : "\\%03o", path[start]);
}

static void describe(struct site *site)
{
	const struct path *path = file_user_path(site->file);
	/* Asked first: a name that has gone does not come back. */
	bool deleted = d_unlinked(path->dentry) || path->dentry->d_inode->i_nlink == 0;
	char *name = d_path(path, site->path, sizeof(site->path));
	size_t size;

	if (IS_ERR(name)) {
		name = site->path;
		snprintf(name, sizeof(site->path), ".../%pd", path->dentry);
	}

	size = strlen(name);
	if (deleted && size > strlen(DELETED) && !strcmp(name + size - strlen(DELETED), DELETED))
		size -= strlen(DELETED);
	append_path(site, name, size);

	if (site->has_address)
		append(site, "+0x%llx", site->address);
	else
		append(site, " offset 0x%llx", site->offset);
	if (site->build_id_size)
		append(site, " build-id %*phN", site->build_id_size, site->build_id);
	if (deleted)
		append(site, DELETED);
}

static bool lock_soon(struct mm_struct *mm)
{
	unsigned long deadline = jiffies + LOCK_PATIENCE;

	while (!mmap_read_trylock(mm)) {
		if (time_after(jiffies, deadline))
			return false;
		schedule_timeout_uninterruptible(1);
	}
	return true;
}

/* Returns text for kfree(), or NULL if no file is mapped there or none can be named now. */
char *kpac_describe_site(unsigned long address)
{
	struct site *site = kzalloc(sizeof(*site), GFP_NOIO | __GFP_NORETRY | __GFP_NOWARN);
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;

	if (site && lock_soon(mm)) {
		vma = vma_lookup(mm, address);
		if (vma && vma->vm_file) {
			site->file = vma->vm_file;
			site->offset = ((u64)vma->vm_pgoff << PAGE_SHIFT) + address - vma->vm_start;
			site->reads_left = may_read(vma) ? MAX_READS : 0;
			read_elf(site);
			describe(site);
		}
		mmap_read_unlock(mm);
	}

	if (site && site->length)
		return site->text;
	kfree(site);
	return NULL;
}
